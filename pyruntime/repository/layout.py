"""Which folders of a repository are models, and which of a model's versions are served."""

from __future__ import annotations

from pathlib import Path

from pyruntime.config.errors import ConfigError
from pyruntime.config.files import config_path, version_numbers
from pyruntime.config.formats import ENSEMBLE
from pyruntime.config.schema import ModelConfig

# Made by Python, by macOS's zip files, and at the root of a mounted volume.
_NOT_MODELS = ("__pycache__", "__MACOSX", "lost+found")


def model_folders(root: Path) -> list[Path]:
    """The folders of a repository's models, by name."""
    try:
        folders = sorted(
            path
            for path in root.iterdir()
            if not path.name.startswith(".") and path.name not in _NOT_MODELS and path.is_dir()
        )
        is_a_model = config_path(root).exists() and not any(
            config_path(folder).exists() for folder in folders
        )
    except OSError as error:
        raise ConfigError(f"{root}: cannot read the model repository: {error.strerror}") from None
    if is_a_model:
        raise ConfigError(
            f"{root}: this is one model's folder; the repository is the folder that holds it"
        )
    return folders


def select_versions(config: ModelConfig, folder: Path) -> list[int]:
    """The versions that the model's policy serves, ascending. There is at least one."""
    present = version_numbers(folder)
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
        raise ConfigError(
            f"{config_path(folder)}: version_policy selects none of the model's versions, "
            f"which are {present}"
        )
    return chosen
