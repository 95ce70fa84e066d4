"""Turns a request's tensors into a pipeline's arguments, and its results into a tensor."""

import base64
import contextlib
import difflib
import io
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime._worker import InferenceRequest, InferenceResponse, Tensor
from pyruntime.backends.huggingface import media
from pyruntime.common import huggingface_tasks as tasks

# Each gives a BYTES tensor's value from its elements.
_CONTENT_TYPES: dict[str, Callable[[list[bytes]], Any]] = {
    "str": lambda elements: [one.decode() for one in elements],
    "base64": lambda elements: [media.unwrapped(one) for one in elements],
    "hg_json": lambda elements: json.loads(_only(elements)),
    "hg_jsonlist": lambda elements: [json.loads(one) for one in elements],
    "pillow_image": lambda elements: [media.image(media.unwrapped(one)) for one in elements],
    "raw": lambda elements: _only(elements).decode(),
}
_TYPO_SIMILARITY = 0.82  # how alike a misspelt option is to what was meant


@dataclass
class PipelineArguments:
    subject: Any  # what the model runs on: the first positional argument, or None
    others: list[Any]
    keywords: dict[str, Any]
    wants_text: bool = False  # it came as `text_input`, and so also gets `text_output`

    @property
    def is_empty(self) -> bool:
        return isinstance(self.subject, list) and not self.subject


class RequestReader:
    """Reads a request as `PipelineArguments`. Raises ValueError if it cannot be served."""

    def __init__(
        self, task: tasks.Task, sampling_rate: int, generates: bool, forbidden: Collection[str]
    ) -> None:
        """`forbidden` are generation options of `transformers` that a request may not set."""
        self._task = task
        self._rate = sampling_rate
        self._forbidden = forbidden if generates else ()
        self._takes_text_pairs = {"text", "text_pair"} in task.object_keys
        # Every step of a graph gets the request's parameters, and these are for other models.
        self._for_others = frozenset().union(
            () if generates else tasks.GENERATING,
            () if task.medium == "text" else tasks.TOKENIZING,
            () if task.medium == "audio" else tasks.SPEECH,
            () if generates or task.medium == "text" else ["max_length"],
        )

    def read(self, request: InferenceRequest) -> PipelineArguments:
        parameters = json.loads(request.parameters())
        values: dict[str, Any] = {}
        for tensor in request.inputs():
            name = tensor.name()
            with _errors_about(name):
                if name in values:
                    raise ValueError("it is given more than once")
                values[name] = self._value(tensor, parameters.get("content_type"))
        if not values:
            raise ValueError("the request has no input; send 'args' or 'array_inputs'")
        for name, value in parameters.items():
            if name not in values and self._is_option(name):
                with _errors_about(name, "parameter"):
                    values[name] = _option(name, value)
        return self._call(values)

    def _is_option(self, parameter: str) -> bool:
        if parameter in tasks.KEYWORDS:
            return parameter not in self._for_others
        if parameter in self._forbidden:
            raise ValueError(f"the parameter {parameter!r} cannot be set by a request")
        own = tasks.OPTIONS - self._for_others
        if close := difflib.get_close_matches(parameter, own, n=1, cutoff=_TYPO_SIMILARITY):
            raise ValueError(f"there is no parameter {parameter!r}; did you mean {close[0]!r}?")
        return False

    def _call(self, values: dict[str, Any]) -> PipelineArguments:
        has_args = "args" in values
        args = as_list(values.pop("args", []))
        if len(args) > 1 and not self._task.takes_pair:
            args = [args]
        subjects = [name for name in values if name in tasks.SUBJECTS]
        if len(subjects) + bool(args and not self._task.takes_pair) > 1:
            found = ["args", *subjects] if args else subjects
            raise ValueError(f"inputs {found} all say what to run the model on; send only one")
        name = subjects[0] if subjects else "args"
        if subjects:
            value = values.pop(name)
            if name == "array_inputs":
                value = as_list(value)
            elif name == "text_input" and len(as_list(value)) == 1:
                (value,) = as_list(value)
            args.insert(0, value)
        if not args:
            has_no_rows = has_args or values.get("question") == []
            return PipelineArguments([] if has_no_rows else None, [], values)
        with _errors_about(name):
            subject = self._subject(args[0])
        if isinstance(subject, dict) and "role" in subject:
            subject = [subject]  # a chat of one message
        if self._takes_text_pairs:
            subject = _paired(name, subject, values.pop("text_pair", None))
        elif "text_pair" in values:
            raise ValueError("only text-classification takes 'text_pair'")
        return PipelineArguments(subject, args[1:], values, wants_text=name == "text_input")

    def _value(self, tensor: Tensor, default: object) -> Any:
        name, array = tensor.name(), tensor.as_numpy()
        is_subject = name == "args" or name in tasks.SUBJECTS
        if not is_subject and name not in tasks.KEYWORDS:
            raise ValueError(
                "no pipeline is given such an argument; send 'args', 'array_inputs', "
                f"or one of {', '.join(sorted(tasks.KEYWORDS))}"
            )
        if not array.size:
            if name in tasks.CONTENTS or (is_subject and not len(array)):
                return []
            raise ValueError("it has no elements")
        if array.dtype != object:
            if is_subject:
                return self._arrays(array)
            return array.item() if array.size == 1 else array.tolist()

        content_type = tensor.parameters().get("content_type")
        if not content_type and default in _CONTENT_TYPES:
            content_type = str(default)
        elements = array.ravel().tolist()
        if is_subject and self._task.medium != "text" and content_type in (None, "str"):
            return elements  # files are not UTF-8
        if (decode := _CONTENT_TYPES.get(str(content_type or "str"))) is None:
            raise ValueError(
                f"its content_type is {content_type!r}; use one of {', '.join(_CONTENT_TYPES)}"
            )
        value = decode(elements)
        if not is_subject:
            is_text = content_type in (None, "str", "raw")
            return _option(name, value) if is_text else _checked(name, value)
        if not content_type:
            value = [self._object_or_text(one) for one in value]
        has_pairs = self._takes_text_pairs and array.ndim > 1 and array.shape[-1] == 2
        if has_pairs and all(isinstance(one, str | bytes) for one in value):
            pairs = zip(self._subject(value[::2]), self._subject(value[1::2]), strict=True)
            return [{"text": text, "text_pair": pair} for text, pair in pairs]
        return value

    def _object_or_text(self, text: str) -> Any:
        if self._task.object_keys and text.lstrip().startswith("{"):
            with contextlib.suppress(ValueError, RecursionError):
                if (value := json.loads(text)).keys() in self._task.object_keys:
                    return value
        return text

    def _arrays(self, array: NDArray[Any]) -> list[Any]:
        if self._task.medium == "audio":
            is_one = array.ndim == 1 or array.shape[1:] == (1,)  # MLServer writes [N] as [N, 1]
            return [array.ravel()] if is_one else list(array)
        raise ValueError(f"it is {array.dtype}, but the model takes {self._task.medium}, as BYTES")

    def _subject(self, value: Any) -> Any:
        """Decodes every file in the value, so that the pipeline cannot mistake text for a path."""
        if isinstance(value, list):
            if not all(one for one in value if isinstance(one, list)):
                raise ValueError("it holds an empty list")
            return [self._subject(one) for one in value]
        if self._task.medium == "text":
            return value.decode() if isinstance(value, bytes) else value
        if isinstance(value, str | bytes):
            file = media.unwrapped(value.encode() if isinstance(value, str) else value)
            is_audio = self._task.medium == "audio"
            return media.audio(file, self._rate) if is_audio else media.image(file)
        if self._task.medium == "audio":
            if isinstance(value, np.ndarray):
                return media.waveform(value, self._rate, self._rate)
            if isinstance(value, dict):
                samples = value.get("raw", value.get("array"))
                return media.waveform(samples, value.get("sampling_rate"), self._rate)
        elif media.is_image(value):
            return value
        elif isinstance(value, dict) and "image" in value:
            rest = {key: one for key, one in value.items() if key in tasks.CONTENTS}
            return rest | {"image": self._subject(value["image"])}
        raise ValueError(f"the model takes {self._task.medium}, not {type(value).__name__}")


@contextlib.contextmanager
def _errors_about(name: str, role: str = "input") -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{role} {name!r}: {error}") from None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _paired(name: str, subject: Any, seconds: Any) -> Any:
    """Turns each pair of texts into the dict that text-classification takes."""
    if seconds is not None:
        firsts, seconds = as_list(subject), as_list(seconds)
        if len(firsts) != len(seconds):
            raise ValueError(
                f"'text_pair' needs as many texts as {name!r}, which has {len(firsts)}, "
                f"but it has {len(seconds)}"
            )
        subject = [list(pair) for pair in zip(firsts, seconds, strict=True)]
    if not isinstance(subject, list):
        return subject
    return [
        {"text": one[0], "text_pair": one[1]} if isinstance(one, list) and len(one) == 2 else one
        for one in subject
    ]


def _only(elements: list[bytes]) -> bytes:
    if len(elements) != 1:
        raise ValueError(f"its content_type takes one element, not {len(elements)}")
    return elements[0]


def _option(name: str, text: Any) -> Any:
    """Parses an option that was sent as text, such as "true" or "3"."""
    if name in tasks.OPTIONS or name in tasks.PHRASES or name in tasks.GROUPS:
        if isinstance(text, list) and len(text) == 1:
            text = text[0]
        if isinstance(text, str) and name not in tasks.PHRASES:
            with contextlib.suppress(ValueError):
                text = json.loads(text)
    return _checked(name, text)


def _checked(name: str, value: Any) -> Any:
    if name in tasks.GROUPS:
        if not isinstance(value, dict):
            raise ValueError(f"it must be one JSON object, not {type(value).__name__}")
        if unknown := sorted(value.keys() - tasks.OPTIONS):
            raise ValueError(f"it may not set {unknown}, only {', '.join(sorted(tasks.OPTIONS))}")
    return value


def response_of(call: PipelineArguments, prediction: Any) -> InferenceResponse:
    results = as_list(prediction)
    rows = _column([json.dumps(one, default=_plain) for one in results])
    outputs = [Tensor("output", rows, {"content_type": "hg_jsonlist"})]
    if call.wants_text and (texts := list(_written_texts(results))):
        outputs.append(Tensor("text_output", _column(texts)))
    return InferenceResponse(outputs)


def _column(texts: list[str]) -> NDArray[Any]:
    return np.array(texts, dtype=object).reshape(len(texts), 1)


def _written_texts(results: list[Any]) -> Iterator[str]:
    for result in (one for group in results for one in as_list(group) if isinstance(one, dict)):
        for key in result.keys() & tasks.WRITTEN_TEXTS:
            text = result[key]
            yield text if isinstance(text, str) else text[-1]["content"]  # a chat's last message


def _plain(value: Any) -> Any:
    if not media.is_image(value):
        return value.tolist()  # NumPy's and PyTorch's
    file = io.BytesIO()
    value.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
