"""A MkDocs hook that generates the tables of flags, metrics and config fields from the code.

A page asks for one with a line such as `<!-- generated: flags -->`. pyruntime must be installed.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from pyruntime.config.schema import ModelConfig
from pyruntime.config.support import TABLE, Support
from pyruntime.options.flags import FLAGS
from pyruntime.telemetry.metrics.definitions import METRICS


def on_page_markdown(markdown: str, **_: object) -> str:
    generators = {"flags": _flags, "metrics": _metrics, "config-fields": _config_fields}
    return re.sub(r"<!-- generated: (.*) -->", lambda at: "\n".join(generators[at[1]]()), markdown)


def _flags() -> Iterator[str]:
    rows = []
    for (status, note), flags in itertools.groupby(FLAGS, lambda one: (one.status, one.note)):
        names = (f"--{name}" for flag in flags for name in (flag.name, flag.alias) if name)
        rows.append((_code(names), status.value, _escaped(note)))
    yield from _table(("Flag", "Status", "Meaning"), rows)


def _metrics() -> Iterator[str]:
    for title, metrics in METRICS.items():
        yield f"### {title}\n"
        rows = ((_code([m.name]), m.kind, _code(m.labels), _escaped(m.help)) for m in metrics)
        yield from _table(("Metric", "Type", "Labels", "Meaning"), rows)


def _config_fields() -> Iterator[str]:
    rows = (
        (_code([path]), _type_name(_field_at(path)), _status(support), _escaped(support.reason))
        for path, support in sorted(TABLE.items())
    )
    yield from _table(("Field", "Type", "Status", "Why it is not honoured"), rows)


def _field_at(path: str) -> Any:
    message = ModelConfig.DESCRIPTOR
    for name in path.split("."):
        field = message.fields_by_name[name]
        message = field.message_type
    return field


def _type_name(field: Any) -> str:
    if (message := field.message_type) and message.GetOptions().map_entry:
        return "map from {} to {}".format(*map(_type_name, message.fields))
    if message:
        name = "message"
    elif field.enum_type:
        name = _code(value.name for value in field.enum_type.values)
    else:
        name = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    is_list = field.default_value == []
    return f"list of {name}" if is_list else name


def _status(support: Support) -> str:
    if support.honoured_by:
        return f"honoured by {_code(support.honoured_by)}; otherwise {support.status.value}"
    return support.status.value


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    for row in (heading, ["---"] * len(heading), *rows):
        yield f"| {' | '.join(row)} |"
    yield ""


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _escaped(text: str) -> str:
    """Plain text as Markdown, with the flags that it names as code."""
    return re.sub(r"--[a-z][\w-]*", r"`\g<0>`", re.sub(r"[*|<\[]", r"\\\g<0>", text))
