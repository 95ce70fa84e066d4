"""`pb_utils.ModelConfig`, with which a Python model's `auto_complete_config` edits its config."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from pyruntime.backends.base import Config, LoadError

_REQUIRED = ("name", "data_type", "dims")
_COMPLETABLE = (
    "max_batch_size",
    "input",
    "output",
    "dynamic_batching",
    "sequence_batching",
    "model_transaction_policy",
)


class ModelConfig:
    """Each method raises ValueError if it contradicts what the configuration already says."""

    def __init__(self, model_config: str) -> None:
        self._model_config: Config = json.loads(model_config)  # published models use this name

    def as_dict(self) -> Config:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (declared := self._model_config["max_batch_size"]) > max_batch_size:
            self._refuse(
                f"the configuration has max_batch_size {declared}, "
                f"but the model takes at most {max_batch_size}"
            )
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for scheduler in ("sequence_batching", "ensemble_scheduling"):
            if scheduler in self._model_config:
                self._refuse(f"it cannot set dynamic_batching: the configuration has {scheduler}")
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, (*_REQUIRED, "optional"))

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, _REQUIRED)

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, bool]) -> None:
        if unknown := sorted(transaction_policy_dict.keys() - {"decoupled"}):
            self._refuse(f"a transaction policy has only 'decoupled', not {unknown}")
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for key, wanted in transaction_policy_dict.items():
            if policy.setdefault(key, wanted) != wanted:
                self._refuse(f"{key} is {policy[key]} in the configuration, but {wanted} here")

    def _add(self, side: str, tensor: Mapping[str, Any], allowed: tuple[str, ...]) -> None:
        which = f"{side} {tensor['name']!r}" if "name" in tensor else f"an {side}"
        if unknown := [key for key in tensor if key not in allowed]:
            self._refuse(f"{which} contains property other than {list(allowed)}: {unknown}")
        for key in _REQUIRED:
            if key not in tensor:
                self._refuse(f"{which} is missing {key!r} property")
        tensor = {**tensor, "dims": list(tensor["dims"])}
        tensors = self._model_config[side]
        declared = next((one for one in tensors if one["name"] == tensor["name"]), None)
        if declared is None:
            tensors.append(tensor)
            return
        for key, wanted in tensor.items():
            if declared.get(key, wanted) not in (wanted, "TYPE_INVALID", []):
                self._refuse(
                    f"{which} has {key} {declared[key]} in the configuration, but {wanted} here"
                )
        declared.update(tensor)

    def _refuse(self, problem: str) -> NoReturn:
        raise ValueError(f"auto_complete_config of model {self._model_config['name']!r}: {problem}")


def completed(config: Config, auto_complete_config: Callable[[ModelConfig], object]) -> Config:
    answer = auto_complete_config(ModelConfig(json.dumps(config)))
    if not isinstance(answer, ModelConfig):
        raise LoadError(
            f"auto_complete_config of model {config['name']!r} must return the "
            f"pb_utils.ModelConfig that it is given, not {type(answer).__name__}"
        )
    return config | {key: value for key, value in answer.as_dict().items() if key in _COMPLETABLE}
