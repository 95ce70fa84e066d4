"""Lays out, as a model repository would have them, files that are kept in some other way."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from google.protobuf import text_format

from pyruntime.config.files import config_path
from pyruntime.config.schema import ModelConfig
from pyruntime.repository.sources.model_source import ModelFiles, Scratch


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
