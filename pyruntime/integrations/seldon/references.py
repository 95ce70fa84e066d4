"""Reads the references by which a pipeline names streams and tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection

from pyruntime.config.errors import choices
from pyruntime.graphs.manifest_document import Part
from pyruntime.integrations.seldon.pipeline import INPUTS, OUTPUTS, Source, Stream

Reference = tuple[Stream, str]  # with a tensor's name, which is empty for all of them
Resolver = Callable[[Part], Reference]
Renames = dict[Stream, dict[str, str]]

_SIDES = (INPUTS, OUTPUTS)
_TAIL = "alone, or followed by .inputs or .outputs, and then perhaps by .TENSOR"


def internal(pipeline: str, names: Collection[str], part: Part) -> Reference:
    """A reference to one of `names`, which are steps, and perhaps the pipeline itself."""
    name, *tail = words = _words(part, "a step's name")
    if not all(words) or not _is_tail(tail):
        part.refuse(f"{part.value!r} is not a reference; write a step's name {_TAIL}")
    if name not in names:
        part.refuse(f"{part.value!r} names no step of this pipeline; {choices(name, names)}")
    if name == pipeline:
        return _reference(pipeline, "", tail or [INPUTS])
    return _reference(pipeline, name, tail or [OUTPUTS])


def external(part: Part) -> Reference:
    words = _words(part, "a pipeline's name")
    pipeline, step, tail = _external_parts(words)
    if not all(words) or not _is_tail(tail):
        part.refuse(
            f"{part.value!r} is not a reference to a pipeline; "
            f"write PIPELINE or PIPELINE.step.STEP {_TAIL}"
        )
    return _reference(pipeline, step, tail or [OUTPUTS])


def internal_renames(pipeline: str, tensor_map: Part) -> Renames:
    """As in Seldon, a key that can match no tensor is ignored."""
    renames: Renames = defaultdict(dict)
    for key, part in tensor_map.entries().items():
        name, *tail = key.split(".")
        _rename(renames, pipeline, "" if name == pipeline else name, tail, part)
    return renames


def external_renames(tensor_map: Part) -> Renames:
    renames: Renames = defaultdict(dict)
    for key, part in tensor_map.entries().items():
        _rename(renames, *_external_parts(key.split(".")), part)
    return renames


def sources(references: Part, resolve: Resolver, renames: Renames) -> tuple[Source, ...]:
    """One for each stream that the list refers to, in the order of their first references."""
    firsts: dict[Stream, Part] = {}
    tensors: dict[Stream, list[str]] = defaultdict(list)
    for part in references.elements():
        stream, tensor = resolve(part)
        firsts.setdefault(stream, part)
        if tensor:
            tensors[stream].append(tensor)
    return tuple(
        Source(stream, tuple(dict.fromkeys(tensors[stream])), renames.get(stream, {}), part)
        for stream, part in firsts.items()
    )


def _words(part: Part, expected: str) -> list[str]:
    if not (text := part.text("")).strip():
        part.refuse(f"this reference is empty; write {expected}, or remove it")
    return text.split(".")


def _external_parts(words: list[str]) -> tuple[str, str, list[str]]:
    if len(words) > 2 and words[1] == "step":
        return words[0], words[2], words[3:]
    return words[0], "", words[1:]


def _is_tail(tail: list[str]) -> bool:
    return not tail or (tail[0] in _SIDES and len(tail) <= 2)


def _reference(pipeline: str, step: str, tail: list[str]) -> Reference:
    return Stream(pipeline, step, tail[0]), ".".join(tail[1:])


def _rename(renames: Renames, pipeline: str, step: str, tail: list[str], part: Part) -> None:
    if not (name := part.text("")):
        part.refuse("the tensor's new name is empty")
    if len(tail) > 1:
        stream, tensor = _reference(pipeline, step, tail)
        renames[stream][tensor] = name
