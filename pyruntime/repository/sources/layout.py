"""A repository's layout: which folders are models, and which of a model's versions are served.

`stage` gives that layout to files that are kept in some other way.
"""

from collections.abc import Mapping
from pathlib import Path

from google.protobuf import text_format

from pyruntime.config.errors import ConfigError, at, refuse
from pyruntime.config.files import ENSEMBLE, config_path, version_numbers
from pyruntime.config.schema import ModelConfig
from pyruntime.repository.sources.model_source import ModelFiles, Scratch, Stamps

# Made by Python, by macOS's zip files, and at the root of a mounted volume.
_NOT_MODELS = ("__pycache__", "__MACOSX", "lost+found")


def is_model_name(folder_name: str) -> bool:
    return not folder_name.startswith(".") and folder_name not in ("", *_NOT_MODELS)


def model_folders(root: Path) -> list[Path]:
    """The folders of a repository's models, by name."""
    try:
        folders = sorted(one for one in root.iterdir() if is_model_name(one.name) and one.is_dir())
        configs = map(config_path, folders)
        is_a_model = config_path(root).exists() and not any(one.exists() for one in configs)
    except OSError as error:
        raise ConfigError(f"{root}: cannot read the model repository: {error.strerror}") from None
    if is_a_model:
        raise ConfigError(
            f"{root}: this is one model's folder; the repository is the folder that holds it"
        )
    return folders


def belongs_to(path: str, version: int) -> bool:
    """Whether a path in a model's folder is neither a configuration nor another version's."""
    top = path.partition("/")[0]
    return top == str(version) if top.isdecimal() else top not in ("config.pbtxt", "configs")


def stamps_of_version(stamps: Stamps, version: int) -> Stamps:
    return {path: stamp for path, stamp in stamps.items() if belongs_to(path, version)}


def select_versions(config: ModelConfig, folder: Path, may_lack_folders: bool = False) -> list[int]:
    """The versions that the model's policy serves, ascending.

    There is at least one, unless `may_lack_folders`: then the list is empty if they are unknown.
    """
    present = version_numbers(folder)
    if may_lack_folders and config.version_policy.specific.versions:
        return sorted(set(config.version_policy.specific.versions))
    if may_lack_folders and not present:
        return []
    if not present and config.platform == ENSEMBLE:
        present = [1]  # it has no files, and git cannot hold an empty folder
    if not present:
        example = folder / "1" / config.default_model_filename
        raise ConfigError(
            f"{folder}: no version folder; a model's files go in a numbered one, as in {example}"
        )

    policy = config.version_policy
    if policy.HasField("specific"):
        chosen = [version for version in present if version in policy.specific.versions]
    elif policy.HasField("latest"):
        chosen = present[max(0, len(present) - policy.latest.num_versions) :]
    else:
        chosen = present
    if not chosen:
        problem = f"version_policy selects none of the model's versions, which are {present}"
        refuse(folder, [at(problem, "version_policy")])
    return chosen


def stage(
    name: str,
    source: ModelFiles,
    scratch: Scratch,
    links: Mapping[str, Path],
    config: ModelConfig | None = None,
) -> ModelFiles:
    """A folder of `links` into `source`, with `config` as its config.pbtxt."""
    # The source's numbered folders are not these versions, so any change there counts for all.
    stamps = {f"./{path}": stamp for path, stamp in source.stamps.items()}
    files = scratch.new_files(name, source.label, stamps, source)
    for path, target in links.items():
        (files.folder / path).parent.mkdir(exist_ok=True)
        (files.folder / path).symlink_to(target)
    if config is not None:
        config_path(files.folder).write_text(text_format.MessageToString(config), encoding="utf-8")
    return files


def numbered_folders(folder: Path) -> dict[int, Path]:
    """Ascending. Unlike a repository's, a number may have leading zeros, as TF Serving's do."""
    named = (path for path in folder.iterdir() if path.name.isascii() and path.name.isdecimal())
    return dict(sorted((int(path.name), path) for path in named if path.is_dir()))
