"""Loads and unloads the archives of a multi-model endpoint. Each holds a model, or an ensemble."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path

from pyruntime._core import Code, Error
from pyruntime.common.tasks import off_loop
from pyruntime.config.errors import ConfigError
from pyruntime.config.files import config_path, version_numbers
from pyruntime.config.read import read_config
from pyruntime.graphs.ensemble.compiler import step_models
from pyruntime.repository.manager import Repository
from pyruntime.repository.sources.layout import model_folders
from pyruntime.repository.sources.overrides import UPLOAD_FLAG

SAGEMAKER_ROOT = Path("/opt/ml/models")


@dataclass(frozen=True)
class Archive:
    url: str
    model: str  # the name under which it is served
    steps: frozenset[str]


class Archives:
    """Archives, by the names that SageMaker gives them. Every method raises only Error."""

    def __init__(self, repository: Repository, root: Path | None, allows_own: bool = False) -> None:
        """An archive must be under `root`, if any, or with `allows_own` belong to this user."""
        self._repository = repository
        self._root = root
        self._allows_own = allows_own
        self._reserved: dict[str, Archive] = {}  # from the start of loading to the end of unloading
        self.loaded: dict[str, Archive] = {}

    def find(self, name: str) -> Archive:
        if name not in self.loaded:
            raise Error(Code.NOT_FOUND, f"model {name[:200]!r} is not loaded")
        return self.loaded[name]

    async def load(self, name: str, url: str, target: str) -> None:
        """`target` is the user's name for it, which metrics show if it can be a model's name."""
        self._repository.require_control()
        if not name or "/" in name:
            raise Error(Code.INVALID_ARGUMENT, f"model_name is {name!r}; expected a name with no /")
        try:
            folder, steps = await off_loop(_find_model, url, self._root, self._allows_own)
        except (ConfigError, OSError, ValueError) as error:
            raise Error(Code.INVALID_ARGUMENT, f"failed to load {name!r}: {error}") from None
        archive = Archive(url, target if target and "/" not in target else name, steps)
        self._reserve(name, archive)
        try:
            await self._repository.load_model(archive.model, folder=folder)
        except Error:
            await self._release(name)
            raise
        self.loaded[name] = archive

    async def unload(self, name: str) -> None:
        """Returns once the memory is free, since SageMaker unloads in order to free it."""
        self.find(name)
        del self.loaded[name]
        await self._release(name)

    def _reserve(self, name: str, archive: Archive) -> None:
        taken = {entry.name for entry in self._repository.catalog.values() if entry.versions}
        for other in self._reserved.values():
            taken |= {other.model, *other.steps}
        if name in self._reserved or archive.model in taken:
            raise Error(Code.ALREADY_EXISTS, f"model {name!r} is already loaded")
        if clashes := sorted(archive.steps & (taken | {archive.model})):
            raise Error(
                Code.INVALID_ARGUMENT,
                f"failed to load {name!r}: other models are already named {clashes}; all archives "
                "share one namespace, so give each ensemble's steps names of their own",
            )
        self._reserved[name] = archive

    async def _release(self, name: str) -> None:
        models = (self._reserved[name].model, *self._reserved[name].steps)
        try:
            for model in models:
                await self._repository.unload_model(model)
            for model in models:
                await self._repository.wait_unloaded(model)
        finally:
            del self._reserved[name]


def _find_model(url: str, root: Path | None, allows_own: bool) -> tuple[Path, frozenset[str]]:
    """The folder of the model to serve, and the names of the models beside it."""
    path = Path(os.path.realpath(url))
    is_outside = root is not None and not path.is_relative_to(root.resolve())
    if is_outside and not allows_own:
        raise ConfigError(f"url is {url!r}; a folder outside {root} needs {UPLOAD_FLAG}")
    if not (url.startswith("/") and path.is_dir()):
        raise ConfigError(f"url is {url!r}; expected the absolute path of a folder on this host")
    if is_outside:
        _require_own(path)
    if config_path(path).exists() or version_numbers(path):
        return path, frozenset()
    folders = {folder.name: folder for folder in model_folders(path)}
    for folder in folders.values() if is_outside else ():
        _require_own(folder)
    outermost = set(folders)
    if len(folders) > 1:
        outermost.difference_update(*(step_models(read_config(one)) for one in folders.values()))
    if len(outermost) != 1:
        expected = "one model, or one ensemble and its steps"
        raise ConfigError(f"{url} holds the models {sorted(outermost)}; expected {expected}")
    return folders[min(outermost)], frozenset(folders.keys() - outermost)


def _require_own(folder: Path) -> None:
    """To load what another user of this host can write is to take an upload from them."""
    found = folder.stat()
    if found.st_uid not in (0, os.geteuid()) or found.st_mode & stat.S_IWOTH:
        raise ConfigError(
            f"{folder} belongs to another user, or anyone can write to it; "
            f"loading it needs {UPLOAD_FLAG}"
        )
