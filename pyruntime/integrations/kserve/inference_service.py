"""Reads KServe's `InferenceService` manifest: where the model's files are, and their format."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from pyruntime.config.errors import choices
from pyruntime.graphs.manifest_document import Document, Part
from pyruntime.integrations.kserve.container_settings import MOUNT, options_in, variables_in
from pyruntime.repository.sources.manifests.artifact import NO_PAYLOAD_LOG, Artifact
from pyruntime.repository.sources.manifests.storage import uri_in

_FORMATS = ("sklearn", "xgboost", "tensorflow", "onnx", "pytorch", "triton", "huggingface")
_OTHER_FIELDS = ("lightgbm", "pmml", "paddle")  # older fields, for formats that have no backend

# Fields that say where and how often a predictor would run in a cluster.
_POD_FIELDS = """
    name minReplicas maxReplicas scaleTarget scaleMetric scaleMetricType autoScaling batcher
    containerConcurrency timeout labels annotations deploymentStrategy workerSpec
    storageContainerName volumes ephemeralContainers restartPolicy terminationGracePeriodSeconds
    activeDeadlineSeconds dnsPolicy nodeSelector serviceAccountName serviceAccount nodeName
    automountServiceAccountToken hostNetwork hostPID hostIPC shareProcessNamespace securityContext
    imagePullSecrets hostname subdomain affinity schedulerName tolerations hostAliases priority
    priorityClassName dnsConfig readinessGates runtimeClassName enableServiceLinks overhead os
    preemptionPolicy topologySpreadConstraints setHostnameAsFQDN hostUsers schedulingGates
    resourceClaims resources hostnameOverride
"""
# Likewise for its container, and for the choice of the server that this one stands in for.
_CONTAINER_FIELDS = """
    name image runtimeVersion workingDir ports resources resizePolicy restartPolicy
    restartPolicyRules volumeMounts volumeDevices livenessProbe readinessProbe startupProbe
    lifecycle terminationMessagePath terminationMessagePolicy imagePullPolicy securityContext
    stdin stdinOnce tty
"""

_SPLIT = "serve each revision under a name of its own, behind an InferenceGraph's Splitter"
_NOT_RUN = "containers are not run, and without this one the answers"
_REFUSED_IN_SPEC = {
    "transformer": f"{_NOT_RUN} would differ; make it a Python model, and a step before and after "
    "the predictor in a graph",
    "explainer": "containers are not run, so nothing would answer at :explain; remove it, or write "
    "a Python model that calls the predictor",
    "canary": f"a canary would get no traffic; {_SPLIT}",
}
_REFUSED_IN_PREDICTOR = {
    "logger": NO_PAYLOAD_LOG,
    "containers": f"{_NOT_RUN} may differ; remove it, or make it a step of a graph",
    "initContainers": f"{_NOT_RUN} may differ; prepare the files beforehand, and remove it",
    "storageUris": "a model has one place for its files; gather them, and give it as storageUri",
}
_REFUSED_IN_MODEL = {
    "command": "containers are not run; remove it, or make the program a Python model",
    "envFrom": "it needs Kubernetes; set its variables in the server's environment, and remove it",
    "storage": "it needs Kubernetes; give the files' URL as storageUri",
}

_HUGGINGFACE_OPTIONS = (
    *("model_id", "model_revision", "tokenizer_revision", "task", "dtype", "trust_remote_code"),
    *("max_length", "max_model_len"),
)
_DTYPES = {"half": "float16", "float": "float32"} | {
    name: name for name in ("auto", "float16", "float32", "bfloat16")
}

# KServe's name for a task, and transformers'.
_TASKS = {
    "sequence_classification": "text-classification",
    "token_classification": "token-classification",
    "fill_mask": "fill-mask",
    "text_generation": "text-generation",
    "text2text_generation": "text2text-generation",
    "question_answering": "question-answering",
    "table_question_answering": "table-question-answering",
}


def read(document: Document) -> Artifact | str:
    """The model, or why the document is skipped."""
    predictor = document.spec["predictor"]
    if not _described_by(predictor) and predictor["containers"].is_given:
        return (
            "containers are not run; put a model of this name in a "
            "--model-repository, or give the graph's step a serviceUrl"
        )
    spec = _check_fields(document.spec, ["predictor"], _REFUSED_IN_SPEC)
    predictor = spec["predictor"].required()
    name, model = _format_of(predictor)
    _check_predictor(predictor, model)
    variables = variables_in(model, ["PREDICT_PROBA"])
    if name == "huggingface":
        return _huggingface(document.name, model)
    options_in(model, name, honoured=())
    parameters = {}
    if name == "tensorflow" or (name in ("sklearn", "xgboost") and not _is_on_mlserver(model)):
        parameters["answers_as"] = "kserve"
        if name == "sklearn" and variables.get("PREDICT_PROBA", "").lower() == "true":
            parameters["predict_fn"] = "predict_proba"
    where = model["storageUri"]
    return Artifact(document.name, uri_in(where), where, name, kserve_parameters=parameters)


def _check_fields(part: Part, known: Collection[str], refused: Mapping[str, str]) -> Part:
    part.only(*known, ignored=refused)
    for field, why in refused.items():
        if part[field].value not in (None, []):
            part[field].refuse(why)
    return part


def _check_predictor(predictor: Part, model: Part) -> None:
    known = ["model", *_FORMATS, *_OTHER_FIELDS, "canaryTrafficPercent", *_POD_FIELDS.split()]
    percent = _check_fields(predictor, known, _REFUSED_IN_PREDICTOR)["canaryTrafficPercent"]
    if percent.integer(100, high=100) != 100:
        percent.refuse(
            f"this model would get all of the traffic, and not {percent.value}%; {_SPLIT}"
        )
    known = ["storageUri", "protocolVersion", "args", "env", "confidential"]
    known += ["modelFormat", "runtime", *_CONTAINER_FIELDS.split()]
    _check_fields(model, known, _REFUSED_IN_MODEL)
    model["modelFormat"].only("name", "version")
    model["protocolVersion"].choice("v1", "v2", "grpc-v1", "grpc-v2", default="v1")
    is_encrypted = model["confidential"].only("enabled", "resourceId")["enabled"]
    if is_encrypted.boolean(False):
        is_encrypted.refuse("files are not decrypted; give the decrypted files as storageUri")


def _described_by(predictor: Part) -> list[str]:
    return [field for field in ("model", *_FORMATS, *_OTHER_FIELDS) if predictor[field].is_given]


def _format_of(predictor: Part) -> tuple[str, Part]:
    fields = _described_by(predictor)
    if len(fields) != 1:
        predictor.refuse(
            f"it needs exactly one of model, {', '.join(_FORMATS)}; "
            f"found {', '.join(fields or predictor.entries()) or 'nothing'}"
        )
    model = predictor[fields[0]]
    where = model["modelFormat"]["name"] if fields == ["model"] else model
    name = where.text().lower() if fields == ["model"] else fields[0]
    if name not in _FORMATS:
        where.refuse(f"there is no backend for the format {name!r}; {choices(name, _FORMATS)}")
    return name, model


def _is_on_mlserver(model: Part) -> bool:
    """Of KServe's default runtimes for the V2 protocol, MLServer has the highest priority."""
    if runtime := model["runtime"].text(""):
        return "mlserver" in runtime
    return model["protocolVersion"].text("v1").endswith("v2")


def _huggingface(name: str, model: Part) -> Artifact:
    options = options_in(model, "huggingface", _HUGGINGFACE_OPTIONS)
    for key, (value, word) in options.items():
        if bool(value) == (key == "trust_remote_code"):
            word.refuse(f"--{key} {'takes no' if value else 'needs a'} value")
    given = {key: option.value for key, option in options.items()}
    where = model["storageUri"]
    model_id = given.get("model_id", MOUNT).rstrip("/")
    if model_id.startswith(f"{MOUNT}/"):
        options["model_id"].where.refuse(
            f"--model_id cannot be a folder in {MOUNT}; remove it, and give that folder as "
            "storageUri"
        )
    uri = uri_in(where) if model_id == MOUNT else f"hf://{model_id}"
    extra: dict[str, Any] = {}
    loading: dict[str, Any] = {}
    if uri.startswith("hf://"):
        extra["pretrained_model"], _, revision = uri.removeprefix("hf://").partition(":")
        uri = ""
        if revision := revision or given.get("model_revision", ""):
            loading["revision"] = revision
        if given.get("tokenizer_revision", revision) != revision:
            options["tokenizer_revision"].where.refuse("--tokenizer_revision must be the model's")
    for key, (value, word) in options.items():
        if key == "task":
            if value.lower() not in _TASKS:
                word.refuse(f"the task {value!r} is not supported; {choices(value, _TASKS)}")
            extra["task"] = _TASKS[value.lower()]
        elif key == "dtype":
            if value not in _DTYPES:
                word.refuse(f"--dtype is {value!r}; {choices('', _DTYPES)}")
            loading["dtype"] = _DTYPES[value]
        elif key == "trust_remote_code":
            loading[key] = True
        elif key in ("max_length", "max_model_len"):
            if not value.isdecimal():
                word.refuse(f"--{key} is {value!r}; it must be a whole number of tokens")
            extra["max_length"] = value
    if loading:
        extra["model_kwargs"] = loading
    return Artifact(name, uri, where, "huggingface", extra=extra)
