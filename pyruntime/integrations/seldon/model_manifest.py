"""Reads Seldon's `Model` manifest: where the model's files are, and which runtime they need."""

from pyruntime.graphs.manifest_document import Document
from pyruntime.repository.sources.manifests import storage
from pyruntime.repository.sources.manifests.storage import OTHER_RUNTIMES, Artifact
from pyruntime.repository.sources.mlserver_settings import IMPLEMENTATIONS

# Where and how often the model would run in a cluster.
_IGNORED = (
    *("memory", "replicas", "minReplicas", "maxReplicas", "server", "preloaded", "dedicated"),
    *("dataflow", "schemaUri", "secretName"),
)


def read(document: Document) -> Artifact:
    spec = document.spec.only(
        "storageUri",
        "artifactVersion",
        "requirements",
        "modelType",
        "parameters",
        ignored=(*_IGNORED, "explainer", "llm", "logger"),
    )
    if spec["logger"].is_given:
        spec["logger"].refuse(storage.NO_PAYLOAD_LOG)
    spec["dataflow"].only("cleanTopicsOnDelete")
    for field, runtime in (("explainer", "Alibi Explain"), ("llm", "LLM")):
        if spec[field].is_given:
            spec[field].refuse(
                f"Seldon's {runtime} runtime is not supported; write a Python model that calls "
                "the other model, and put it in a --model-repository under this name"
            )
    requirements = [one.text() for one in spec["requirements"].elements()]
    requirements.append(spec["modelType"].text(""))
    runtimes = (tag for tag in requirements if tag in IMPLEMENTATIONS or tag in OTHER_RUNTIMES)
    parameters = [one.only("name", "value") for one in spec["parameters"].elements()]
    version = spec["artifactVersion"]
    return Artifact(
        document.name,
        storage.uri_in(spec["storageUri"]),
        spec["storageUri"],
        backend=next(runtimes, ""),
        version=version.integer(high=2**32 - 1) if version.is_given else None,
        extra={one["name"].text(): one["value"].text() for one in parameters},
    )
