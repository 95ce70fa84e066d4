"""Reads manifests as a server with every plugin does, but with no server."""

from pyruntime.options.resolve import parse_options
from pyruntime.plugins import load_plugins, manifest_kinds
from pyruntime.repository.sources.manifests import files
from pyruntime.repository.sources.manifests.storage import StoredSource

KINDS = {kind.name: kind for kind in manifest_kinds(load_plugins(parse_options(["--graph=g"], {})))}


def read_manifests(data, file):
    return files.read_manifests(data, file, KINDS)


def read_graph(document):
    return KINDS[document.kind].read_graph(document)


def read_model(document):
    return KINDS[document.kind].read_model(document)


def model_source(document, scratch):
    return StoredSource(document, read_model(document), scratch)
