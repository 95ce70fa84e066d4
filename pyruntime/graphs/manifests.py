"""Picks out the documents of a file that are ours, and checks what all their kinds share."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from pyruntime.config.errors import ConfigError, closest
from pyruntime.graphs.documents import Document, Part
from pyruntime.graphs.yaml_values import read_values
from pyruntime.options import GRAPH_JSON_NAME

_API_VERSIONS = {
    "InferenceGraph": "serving.kserve.io/v1alpha1",
    "InferenceService": "serving.kserve.io/v1beta1",
    "Pipeline": "mlops.seldon.io/v1alpha1",
    "Model": "mlops.seldon.io/v1alpha1",
}
_METADATA = (
    *("name", "namespace", "labels", "annotations", "generateName", "uid", "resourceVersion"),
    *("generation", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
    *("ownerReferences", "finalizers", "managedFields", "selfLink"),
)
SWITCH_ANNOTATION = "pyruntime/unmatched-switch"
_STOP = "serving.kserve.io/stop"
_LONGEST_NAME = 253  # Kubernetes'
_NEAR = 0.8  # how alike a misspelling is to what was meant


@dataclass
class Manifests:
    documents: list[Document] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # a line for the log about each of the others


def read_manifests(data: bytes, file: str) -> Manifests:
    """Raises ConfigError. `file` is only for messages."""
    found = Manifests()
    for part in (one for value in read_values(data, file) for one in _unlisted(value)):
        if kind := _our_kind(part):
            document = _document(kind, part)
            if (stop := document.annotations[_STOP]).text("").lower() == "true":
                found.skipped.append(stop.locate("skipped: it is stopped"))
            else:
                found.documents.append(document)
        else:
            what = f"{part['kind'].text()!r} of {part['apiVersion'].text()!r}"
            found.skipped.append(f"{part.place}: skipped a document of the kind {what}")
    return found


def graph_json_document(spec: str) -> Document:
    """Raises ConfigError."""
    flag = "--graph-json"
    values = read_values(spec.encode(errors="surrogateescape"), flag)
    if len(values) != 1 or not isinstance(values[0].value, dict):
        raise ConfigError(f'{flag}: it takes the spec of an InferenceGraph, as in {{"nodes": ...}}')
    whole = {"metadata": {"name": GRAPH_JSON_NAME}, "spec": values[0].value}
    return Document("InferenceGraph", GRAPH_JSON_NAME, Part(whole, flag, {}), is_from_flag=True)


def _unlisted(part: Part) -> Iterator[Part]:
    """`kubectl get` writes a List, and the API itself a PipelineList, say."""
    if not isinstance(part.value, dict):
        part.refuse("a document must be a mapping, with apiVersion, kind, metadata and spec")
    if part["kind"].text("").endswith("List") and "items" in part.value:
        for item in part["items"].elements():
            yield from _unlisted(item)
    else:
        yield part


def _our_kind(part: Part) -> str | None:
    """None for another program's. A near miss is refused, or its graph would silently be absent."""
    kind = part["kind"].text()
    if not (plain := unicodedata.normalize("NFKC", kind).strip()):
        part["kind"].refuse("this field is required")
    # An LLMInferenceService is no misspelling.
    meant = closest(plain, (one for one in _API_VERSIONS if abs(len(one) - len(plain)) <= 1), _NEAR)
    if meant and not part["apiVersion"].is_given:
        part["apiVersion"].refuse(f"this field is required; use {_API_VERSIONS[meant]!r}")
    version = part["apiVersion"].text()
    if meant is None:
        return None
    groups = {one.partition("/")[0] for one in _API_VERSIONS.values()}
    group = version.partition("/")[0]
    # Tekton has a Pipeline too, and others a Model. Nobody else has the other two.
    if "." in group and not closest(group, groups, _NEAR) and not kind.startswith("Inference"):
        return None
    if kind != meant:
        part["kind"].refuse(f"found {kind!r}; did you mean {meant!r}?")
    if version != _API_VERSIONS[kind]:
        part["apiVersion"].refuse(f"found {version!r}, but {kind} needs {_API_VERSIONS[kind]!r}")
    return kind


def _document(kind: str, part: Part) -> Document:
    part.only("apiVersion", "kind", "metadata", "spec", ignored=["status"])
    named = part["metadata"].only(*_METADATA)["name"]
    name = named.text()
    if not 0 < len(name.encode()) <= _LONGEST_NAME:
        named.refuse(f"a name has from 1 to {_LONGEST_NAME} characters")
    if not name.isprintable() or "/" in name or name.startswith("."):
        named.refuse(f"{name!r} cannot name a model; use letters, digits and '-'")
    root = replace(part, subject=f"{kind} {name!r}")
    root["spec"].required().entries()
    for key, annotation in root["metadata"]["annotations"].entries().items():
        if key.startswith("pyruntime/") and key != SWITCH_ANNOTATION:
            annotation.refuse(f"unknown annotation; did you mean {SWITCH_ANNOTATION!r}?")
    return Document(kind, name, root)
