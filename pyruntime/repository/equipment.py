"""What a model needs beyond its signature, whether it is a scheduler or a graph."""

from __future__ import annotations

import logging
from pathlib import Path

from pyruntime import _core
from pyruntime.config.read import read_labels
from pyruntime.config.schema import ModelConfig

log = logging.getLogger("pyruntime")


def equip(engine: _core.Engine, model: _core.Model, config: ModelConfig, folder: Path) -> None:
    """Gives the model its outputs' labels and the response cache. Raises ConfigError."""
    for output, labels in labels_of(config, folder).items():
        model.set_labels(output, labels)
    if config.response_cache.enable:
        if engine.has_cache:
            model.enable_cache()
        else:
            log.warning(
                "model %r version %d enables response_cache, but the server has none; "
                "start it with --cache-config local,size=BYTES",
                model.name,
                model.version,
            )


def labels_of(config: ModelConfig, folder: Path) -> dict[str, list[bytes]]:
    """By output. Raises ConfigError."""
    labelled = (output for output in config.output if output.label_filename)
    return {output.name: read_labels(folder / output.label_filename) for output in labelled}
