"""Writes diagrams as a Mermaid flowchart, for `pyruntime check --draw`."""

import re
from collections.abc import Iterable, Sequence

from pyruntime.graphs.diagram import Diagram, Edge, Kind, Node, Tensor
from pyruntime.graphs.ir import LATEST

_SHAPES: dict[Kind, str] = {
    "input": "([%s])",
    "output": "([%s])",
    "feed": "([%s])",
    "model": "[%s]",
    "remote": "[/%s/]",
    "split": "{{%s}}",
    "switch": "{{%s}}",
    "collect": "{{%s}}",
    "fork": "{{%s}}",
}
# All but what neither Mermaid, Markdown nor HTML reads. `_` is harmless only inside a word, `-` and
# `.` where they begin no list, and Mermaid finds its keyword `direction` even between quotes.
_SPECIAL = re.compile(
    r"[^A-Za-z0-9 ,/\[\]→_.-]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|[.-](?= |$)|(?<=direction) "
)


def flowchart(diagrams: Sequence[Diagram]) -> str:
    """Mermaid takes one chart to a file, so each graph is a box in it."""
    lines = ["flowchart TD"]
    for number, diagram in enumerate(diagrams):
        box = f"g{number}"
        lines.append(f"  subgraph {box}[{_quoted([f'{diagram.dialect} {diagram.name}'])}]")
        lines.append("    direction TB")
        lines += (f"    {box}n{index}{_node(node)}" for index, node in enumerate(diagram.nodes))
        lines += (f"    {box}n{e.source} {_arrow(e)} {box}n{e.target}" for e in diagram.edges)
        lines.append("  end")
    return "\n".join(lines)


def _node(node: Node) -> str:
    is_named = node.is_step or node.kind in ("input", "output")
    lines = (
        node.label if is_named else f"{node.kind} {node.label}",
        node.model if node.is_step and node.model != node.label else "",
        "" if node.version == LATEST else f"version {node.version}",
        node.url,
        node.note,
    )
    return _SHAPES[node.kind] % _quoted(lines)


def _arrow(edge: Edge) -> str:
    lines = [edge.label, *map(_tensor, edge.tensors)]
    label = f"|{_quoted(lines)}|" if any(lines) else ""
    return ("-.->" if edge.is_trigger else "-->") + label


def _tensor(tensor: Tensor) -> str:
    names = " → ".join(filter(None, (tensor.name, tensor.alias, tensor.renamed)))
    if tensor.shape is None:
        return names
    return f"{names} {tensor.datatype} [{','.join(map(str, tensor.shape))}]"


def _quoted(lines: Iterable[str]) -> str:
    escaped = (_SPECIAL.sub(lambda match: f"#{ord(match[0])};", line) for line in lines if line)
    return '"' + "<br>".join(escaped) + '"'
