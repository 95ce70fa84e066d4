"""The interface between a worker and a backend. It is public: see docs/how-to/backends.md."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from pyruntime._worker import InferenceRequest, InferenceResponse, Tensor, TritonError

__all__ = [
    "Backend",
    "Config",
    "InferenceRequest",
    "InferenceResponse",
    "Instance",
    "LoadError",
    "Tensor",
    "TritonError",
]

# A model's configuration in its JSON form: snake_case, with defaults, and enums by name.
Config = dict[str, Any]


class LoadError(Exception):
    """A model cannot be loaded, and the message alone says why: no traceback is shown."""


@dataclass(frozen=True)
class Instance:
    """Which copy of which model a worker runs."""

    model_name: str
    version: int
    model_folder: Path
    name: str
    default_max_batch_size: int  # for a configuration that leaves it to the backend
    device: int | None = None  # its GPU, if its group is KIND_GPU
    # These two are only set for built-in backends: see `repository/placement.py`.
    divides_cores: bool = False  # each run is to use the threads that `_worker.core_share` says
    scratch_folder: Path | None = None  # for its own files, which are removed after it has ended

    @property
    def version_folder(self) -> Path:
        return self.model_folder / str(self.version)

    def group(self, config: Config) -> Config:
        """Its entry in `instance_group`."""
        groups: dict[str, Config] = {group["name"]: group for group in config["instance_group"]}
        return groups[self.name.rpartition("_")[0]]


class Backend(Protocol):
    """One instance of a model. The entry point group `pyruntime.backends` names the classes.

    A model whose configuration declares no tensors is schemaless. Its requests may bring any
    tensors, even with repeated names, and every output is sent. `max_batch_size` then counts
    requests rather than rows, and the requests of a batch need not be alike.

    Inputs are on the host, unless `load` sets an attribute `takes_device_inputs`. Then an input
    that was made on a GPU arrives on the instance's GPU. Outputs may be on the host or a GPU.
    """

    # If true, every input is this worker's to overwrite. If false, inputs may be read-only, and a
    # tensor that several steps read is never copied.
    writes_inputs: ClassVar[bool]

    def __init__(self, instance: Instance) -> None: ...

    def complete_config(self, config: Config) -> Config:
        """Add what the model's files know. Called before `load`, on a version's first worker."""

    def load(self, config: Config) -> None:
        """Get ready to execute, with the completed and validated configuration."""

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        """Answer a batch, in order. An exception fails the whole batch."""

    def unload(self) -> None:
        """Clean up before the process ends."""
