"""The source of a manifest's model. Its `storageUri` is a folder, an archive or one file, on this
machine or at a URL. The files are laid out as a model's folder, and its configuration is inferred.
"""

import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from pyruntime.config.errors import ConfigError, DeferredCheck
from pyruntime.config.files import FORMATS, config_path
from pyruntime.config.rules.backends import SETTINGS
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs.manifest_document import Document, Part
from pyruntime.repository.sources import mlserver_settings
from pyruntime.repository.sources.layout import is_model_name, numbered_folders, stage
from pyruntime.repository.sources.mlserver_settings import IMPLEMENTATIONS, config_of
from pyruntime.repository.sources.model_source import LocalFolder, ModelFiles, Scratch, Stamps
from pyruntime.repository.sources.object_store import RemoteStore
from pyruntime.worker.unpack import unpack

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")
_CLUSTER_ONLY = ("pvc://", "oci://")

NO_PAYLOAD_LOG = (
    "requests are not sent to a logger, so its record would be lost; remove it, and record them "
    "with a trace of the level TENSORS, or in a step of a graph"
)
# Seldon would write the settings for these runtimes, for which no backend stands in.
OTHER_RUNTIMES = ("mlflow", "alibi-detect", "alibi-explain")

_BY_SUFFIX = {".onnx": "onnxruntime", ".pt": "pytorch", ".pt2": "pytorch"}
_CUSTOM_CLASS = re.compile(rb"^class (\w+)\((?:\w+\.)*MLModel\)", re.MULTILINE)
_MAX_NAMES_SHOWN = 10


@dataclass(frozen=True)
class Artifact:
    """What a manifest says about a model."""

    name: str
    uri: str  # empty if the model has no files
    where: Part  # of the URI
    backend: str = ""  # for files that do not say
    version: int | None = None
    extra: dict[str, Any] = field(default_factory=dict)  # for MLServer's `parameters.extra`
    # Set if KServe's own server would run it. They then replace MLServer's settings.
    kserve_parameters: dict[str, str] = field(default_factory=dict)


def uri_in(part: Part) -> str:
    uri = part.text()
    if not uri or "\0" in uri:
        part.refuse("it must be a path or a URL, such as models/iris or s3://bucket/iris")
    if uri.startswith(_CLUSTER_ONLY):
        part.refuse(f"{uri[:6]} needs Kubernetes; mount the files, and give their path")
    return uri


class StoredSource:
    """A `ModelSource`. It changes when its files or its manifest do."""

    def __init__(self, document: Document, artifact: Artifact, scratch: Scratch) -> None:
        """A path is relative to the manifest. An empty URI is a folder with nothing in it."""
        self._document = document
        self._artifact = artifact
        self._scratch = scratch
        uri, base = artifact.uri.removeprefix("file://"), Path(artifact.where.file).parent
        self._store = RemoteStore(uri, scratch) if "://" in uri else None
        self._path = (base / uri).absolute() if uri and not self._store else None
        # A URL's query may be its signature.
        label = self._store.label.partition("?")[0] if self._store else str(self._path or "")
        self.label = label or artifact.where.location

    def stamps(self) -> Stamps:
        """Storage that cannot be reached counts as a change, so that a poll reports it."""
        try:
            return self._file_stamps() | {"": self._document.content}
        except (OSError, ConfigError):
            return {"": ("unreachable", self._document.content)}

    def is_writing(self, paths: Iterable[str]) -> bool:
        if not self._path:
            return False
        folder = self._path if self._path.is_dir() else self._path.parent
        return LocalFolder(folder).is_writing(filter(None, paths))

    def fetch(self, stamps: Stamps | None) -> ModelFiles:
        if stamps is not None and stamps[""] != self._document.content:
            stamps = self._file_stamps() | {"": self._document.content}  # raises the reason
        try:
            files = self._fetch_folder(stamps)
        except OSError as error:
            problem = f"cannot read {self.label}: {error.strerror or error}"
            raise ConfigError(self._artifact.where.locate(problem)) from None
        files = _model_folder(self._artifact, files)
        links, config = _plan_links(self._artifact, files)
        _refuse_unused_settings(self._artifact, files, config)
        return stage(self._artifact.name, files, self._scratch, links, config)

    def _file_stamps(self) -> Stamps:
        if self._store:
            return self._store.whole().stamps()
        if not self._path:
            return {}
        if self._path.is_dir():
            return LocalFolder(self._path).stamps()
        status = self._path.stat()
        return {self._path.name: (status.st_size, status.st_mtime_ns, status.st_ctime_ns)}

    def _fetch_folder(self, stamps: Stamps | None) -> ModelFiles:
        name, label = self._artifact.name, self.label
        if self._path and self._path.is_dir():
            return LocalFolder(self._path).fetch(stamps)
        if self._store:
            files = self._store.whole().fetch(stamps)
        else:
            files = self._scratch.new_files(name, label, stamps or {})
            if self._path:
                (files.folder / self._path.name).symlink_to(self._path.resolve(strict=True))
        entries = [path for path in files.folder.iterdir() if is_model_name(path.name)]
        if len(entries) == 1 and entries[0].name.endswith(_ARCHIVES) and entries[0].is_file():
            unpacked = self._scratch.new_files(name, label, files.stamps)
            _unpack(entries[0], unpacked.folder)
            return unpacked
        return ModelFiles(files.folder, label, files.stamps, files)


def _unpack(archive: Path, folder: Path) -> None:
    try:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as members:
                members.extractall(folder)
        else:
            unpack(archive, folder)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError):
        raise OSError("it is not a whole zip or tar archive") from None
    except (ValueError, RuntimeError) as error:  # a path that leads outside, or a password
        raise OSError(str(error)) from None


def _refuse_unused_settings(
    artifact: Artifact, source: ModelFiles, config: ModelConfig | None
) -> None:
    has_settings = config is not None and SETTINGS in config.parameters
    unused = [] if has_settings else [*artifact.extra]
    if config is None and "predict_fn" in artifact.kserve_parameters:
        unused.append("PREDICT_PROBA")
    if unused:
        artifact.where.refuse(
            f"the setting {unused[0]!r} would be lost, as {source.label} is served as a Triton "
            "model; remove it here, and give it among the parameters of a config.pbtxt"
        )


def _model_folder(artifact: Artifact, source: ModelFiles) -> ModelFiles:
    """The model's own folder, if `source` is a model repository or an archive of a folder."""
    entries = [path for path in source.folder.iterdir() if is_model_name(path.name)]
    folders = {path.name: path for path in entries if path.is_dir()}
    if numbered_folders(source.folder) or "model.savedmodel" in folders:
        return source
    if len(folders) < len(entries):  # a repository may have a README
        folders = {name: path for name, path in folders.items() if config_path(path).exists()}
        if config_path(source.folder).exists() or mlserver_settings.find(source):
            return source
    name = next(iter(folders)) if len(folders) == 1 else artifact.name
    if name in folders:
        inner = ModelFiles(folders[name], f"{source.label}/{name}", source.stamps, source)
        return _model_folder(artifact, inner)
    if any(config_path(path).exists() or numbered_folders(path) for path in folders.values()):
        artifact.where.refuse(
            f"{source.label} is a repository of the models {sorted(folders)}; name one of them, "
            "or serve them all with --model-repository"
        )
    return source


def _plan_links(
    artifact: Artifact, source: ModelFiles
) -> tuple[dict[str, Path], ModelConfig | None]:
    """The links of the model's folder, and its configuration unless one is among them."""
    root = source.folder
    if config_path(root).exists():
        links = {path.name: path for path in root.iterdir() if not path.name.isdecimal()}
        return links | {str(n): path for n, path in _versions(artifact, source).items()}, None

    found = None if artifact.kserve_parameters else mlserver_settings.find(source, artifact.version)
    if found:
        version, folder = found
        settings = mlserver_settings.read(source, folder)
        default = IMPLEMENTATIONS.get(artifact.backend)
        config = config_of(artifact.name, version, settings, artifact.extra, default)
        return {str(version): folder}, config

    version, folder = max(_versions(artifact, source).items())
    if (folder / "saved_model.pb").exists():
        return {f"{version}/model.savedmodel": folder}, _config(artifact, "tensorflow")
    return {str(version): folder}, _config_for_files(artifact, source, version, folder)


def _versions(artifact: Artifact, source: ModelFiles) -> dict[int, Path]:
    versions = numbered_folders(source.folder)
    if artifact.version is None:
        return versions or {1: source.folder}
    if artifact.version not in versions:
        _refuse_missing_files(
            artifact,
            f"artifactVersion is {artifact.version}, but the version folders of {source.label} "
            f"are {list(versions)}",
        )
    return {artifact.version: versions[artifact.version]}


def _config_for_files(
    artifact: Artifact, source: ModelFiles, version: int, folder: Path
) -> ModelConfig:
    if artifact.kserve_parameters and artifact.backend in IMPLEMENTATIONS:
        return _config(artifact, artifact.backend)
    if implementation := IMPLEMENTATIONS.get(artifact.backend) or _custom_class(folder):
        settings = replace(artifact.where, value={}, path=())  # errors point at the manifest
        return config_of(artifact.name, version, settings, artifact.extra, implementation)
    if artifact.backend in OTHER_RUNTIMES:
        _refuse_missing_files(
            artifact,
            f"the requirement {artifact.backend!r} needs a {mlserver_settings.FILENAME} in "
            f"{source.label} that names its runtime's class, whose package must be installed",
        )
    for known in FORMATS:
        if (folder / known.filename).exists():
            return _config(artifact, known.backend, known.filename)
    models = [path for path in folder.iterdir() if path.suffix in _BY_SUFFIX]
    if len(models) != 1:
        _refuse_files(artifact, source)
    return _config(artifact, _BY_SUFFIX[models[0].suffix], models[0].name)


def _config(artifact: Artifact, backend: str, filename: str = "") -> ModelConfig:
    config = ModelConfig(backend=backend, default_model_filename=filename)
    # A manifest has no way to refuse the GPUs that KIND_AUTO would take.
    group = config.instance_group.add()
    group.kind = group.KIND_CPU
    for key, value in artifact.kserve_parameters.items():
        config.parameters[key].string_value = value
    return config


def _custom_class(folder: Path) -> str | None:
    for path in sorted(folder.glob("[!.]*.py")):
        if found := _CUSTOM_CLASS.search(path.read_bytes()):
            return f"{path.stem}.{found[1].decode()}"
    return None


def _refuse_files(artifact: Artifact, source: ModelFiles) -> NoReturn:
    names = sorted(path.name for path in source.folder.iterdir())
    if "model-store" in names or any(name.endswith(".mar") for name in names):
        artifact.where.refuse(
            f"{source.label} is for TorchServe, whose archives cannot run here; export the model "
            "as TorchScript, to 1/model.pt beside a config.pbtxt"
        )
    _refuse_missing_files(
        artifact,
        f"found no model in {source.label}, which holds {names[:_MAX_NAMES_SHOWN]}; it needs a "
        f"config.pbtxt, a {mlserver_settings.FILENAME}, or a file such as model.onnx",
    )


def _refuse_missing_files(artifact: Artifact, problem: str) -> NoReturn:
    """`check --configs-only` allows this, since another machine may have the files."""
    raise ConfigError(artifact.where.locate(problem), deferral=DeferredCheck.MACHINE)
