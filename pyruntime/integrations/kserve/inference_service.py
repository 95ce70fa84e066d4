"""Reads KServe's `InferenceService` manifest: where the model's files are, and their format.

Each field, and each of the container's `args` and `env`, is either harmless, honoured or refused.
"""

import os
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from pyruntime.config.errors import choices, closest
from pyruntime.config.rules.backends import ESTIMATOR_BACKENDS
from pyruntime.graphs.manifest_document import Document, Part
from pyruntime.repository.sources.manifests.storage import NO_PAYLOAD_LOG, Artifact, uri_in

_FORMATS = (*ESTIMATOR_BACKENDS, "tensorflow", "onnx", "pytorch", "triton", "huggingface")
_OTHER_FIELDS = ("pmml", "paddle")  # older fields, for formats that have no backend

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

_MOUNT = "/mnt/models"  # where KServe puts the files of `storageUri`
_NAMES_THE_FILES = ("model_dir", "model_base_path", "model_store", "model_repository")

# By server, the options that say only how it listens, logs, or spends cores and memory.
_KSERVE = """
    model_name http_port grpc_port workers max_threads max_asyncio_workers enable_grpc event_loop
    enable_docs_url enable_latency_logging configure_logging log_config_file access_log_format
    timeout_keep_alive grpc_max_*_message_length nthread
"""
_HUGGINGFACE = """
    backend disable_log_* max_log_len return_token_type_ids gpu_memory_utilization enforce_eager
    tensor_parallel_size pipeline_parallel_size max_num_seqs max_num_batched_tokens swap_space
    block_size enable_prefix_caching enable_chunked_prefill distributed_executor_backend
"""
_TF_SERVING = """
    model_name port rest_api_port rest_api_num_threads rest_api_timeout_in_ms grpc_max_threads
    enable_batching batching_parameters_file tensorflow_*_parallelism monitoring_config_file
    enable_model_warmup file_system_poll_wait_seconds per_process_gpu_memory_fraction
"""
_TRITON = """
    log_* allow_* *_port *_thread_count *_pool_byte_size metrics_* trace_* exit_* strict_*
    model_control_mode load_model repository_poll_secs disable_auto_complete_config
"""
_TORCHSERVE = "disable_token_auth enable_model_api"
_HARMLESS_OPTIONS = {
    **dict.fromkeys(ESTIMATOR_BACKENDS, _KSERVE),
    "huggingface": _KSERVE + _HUGGINGFACE,
    "tensorflow": _TF_SERVING,
    "onnx": _TRITON,
    "triton": _TRITON,
    "pytorch": _TRITON + _TORCHSERVE,
}

# Threads, logs, devices, caches, and access to storage, without which a load fails visibly.
_HARMLESS_VARIABLES = """
    *_NUM_THREADS TOKENIZERS_PARALLELISM *_LOG_LEVEL *_LOGLEVEL *_LOGGING_LEVEL PYTHONUNBUFFERED
    CUDA_VISIBLE_DEVICES NVIDIA_* NCCL_* PYTORCH_CUDA_ALLOC_CONF VLLM_CPU_* SAFETENSORS_FAST_GPU
    HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_HOME HF_HUB_* TRANSFORMERS_CACHE
    AWS_* S3_* AZURE_* GOOGLE_APPLICATION_CREDENTIALS *_PROXY
    MLSERVER_*_PORT MLSERVER_*PARALLEL_WORKERS MLSERVER_DEBUG MLSERVER_MODEL_NAME
    TS_SERVICE_ENVELOPE
"""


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
    variables = _variables_in(model, ["PREDICT_PROBA"])
    if name == "huggingface":
        return _huggingface(document.name, model)
    _options_in(model, name, honoured=())
    parameters = {}
    if name == "tensorflow" or (name in ESTIMATOR_BACKENDS and not _is_on_mlserver(model)):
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
        problem = f"this model would get all of the traffic, and not {percent.value}%"
        percent.refuse(f"{problem}; {_SPLIT}")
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
    options = _options_in(model, "huggingface", _HUGGINGFACE_OPTIONS)
    for key, (value, word) in options.items():
        if bool(value) == (key == "trust_remote_code"):
            word.refuse(f"--{key} {'takes no' if value else 'needs a'} value")
    given = {key: option.value for key, option in options.items()}
    where = model["storageUri"]
    model_id = given.get("model_id", _MOUNT).rstrip("/")
    if model_id.startswith(f"{_MOUNT}/"):
        options["model_id"].where.refuse(
            f"--model_id cannot be a folder in {_MOUNT}; remove it, and give that folder as "
            "storageUri"
        )
    uri = uri_in(where) if model_id == _MOUNT else f"hf://{model_id}"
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


class Option(NamedTuple):
    value: str  # empty for a switch
    where: Part


def _options_in(container: Part, model_format: str, honoured: Collection[str]) -> dict[str, Option]:
    """The `honoured` among its `args`, which may be `--name=value` or `--name value`."""
    words = container["args"].elements()
    if words and words[0].text() == "tritonserver":
        del words[0]
    options = {}
    while words:
        word = words.pop(0)
        if not word.text().startswith("--"):
            word.refuse(f"{word.text()!r} is not an option; write it as --name=value")
        flag, equals, value = word.text().partition("=")
        if not equals and words and not words[0].text().startswith("--"):
            value = words.pop(0).text()
        name = flag[2:].replace("-", "_")
        if name in honoured:
            options[name] = Option(value, word)
        elif name in _NAMES_THE_FILES:
            if value.rstrip("/") != _MOUNT:
                word.refuse(f"{flag} must be {_MOUNT}; give the files' own path as storageUri")
        elif not _matches_any(name, _HARMLESS_OPTIONS[model_format]):
            close = closest(name, honoured, likeness=0.8)
            advice = f"did you mean '--{close}'?" if close else "remove it to do without it"
            word.refuse(f"{flag} is not supported; {advice}")
    return options


def _variables_in(container: Part, honoured: Collection[str]) -> dict[str, str]:
    """The `honoured` among its `env`. Models have the server's, which must hold any others."""
    variables = {}
    for entry in container["env"].elements():
        name = entry.only("name", "value", "valueFrom")["name"].text()
        value, is_secret = entry["value"].text(""), entry["valueFrom"].is_given
        if name in honoured:
            if is_secret:
                entry.refuse(f"valueFrom needs Kubernetes; give {name} its value here")
            variables[name] = value
        elif _matches_any(name.upper(), _HARMLESS_VARIABLES):
            continue
        elif name.startswith("MLSERVER_"):
            entry.refuse(f"{name} is not read; put the setting in the model's model-settings.json")
        elif name not in os.environ or (os.environ[name] != value and not is_secret):
            entry.refuse(
                f"{name} is not set to this in the server's environment, which is the one that "
                "models have; set it there, or remove it here"
            )
    return variables


def _matches_any(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
