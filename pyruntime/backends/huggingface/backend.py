"""Runs requests through a pipeline, and batches them only where that cannot change a result."""

from __future__ import annotations

import contextlib
import copy
import logging
import re
from typing import Any

import numpy as np
import torch
import transformers

from pyruntime._worker import InferenceRequest, InferenceResponse, TritonError
from pyruntime.backends.base import Config
from pyruntime.backends.common.builtin_backend import BuiltinBackend, require_extra
from pyruntime.backends.common.errors import answer_each
from pyruntime.backends.common.parameters import mlserver_settings
from pyruntime.backends.common.torch_setup import set_threads, use_gpu
from pyruntime.backends.huggingface.arguments import (
    PipelineArguments,
    RequestReader,
    as_list,
    response_of,
)
from pyruntime.backends.huggingface.loading import HuggingFaceSettings, open_pipeline
from pyruntime.backends.huggingface.media import is_image

log = logging.getLogger(__name__)

_DECODERS = {"text": (), "audio": ("av",), "image": ("PIL",)}
_DEFAULT_NEW_TOKENS = 256  # the default of the text-generation pipeline


class HuggingFaceBackend(BuiltinBackend):
    writes_inputs = True  # `transformers` may write to the arrays that it is given

    def complete_config(self, config: Config) -> Config:
        settings = HuggingFaceSettings(config, self._instance)
        is_unset = not (config["max_batch_size"] or config["input"] or config["output"])
        size = mlserver_settings(config).get("max_batch_size")
        size = size or self._instance.default_max_batch_size
        if is_unset and settings.task.batches and size > 1:
            return {"dynamic_batching": {}} | config | {"max_batch_size": size}
        return config

    def load(self, config: Config) -> None:
        settings = HuggingFaceSettings(config, self._instance)
        medium = settings.task.medium
        require_extra(f"Hugging Face {medium} models", "huggingface", *_DECODERS[medium])
        # Without CUDA, some versions of `transformers` would quietly run on the CPU.
        if gpu := re.fullmatch(r"(?:cuda:)?(\d+)|cuda", str(settings.device)):
            use_gpu(int(gpu[1] or 0))
        set_threads(settings.intra_op_threads, settings.inter_op_threads, config)

        self._name = config["name"]
        self._task_name = settings.task_name
        self._pipeline = open_pipeline(settings)
        self._max_length = settings.max_length
        rate = getattr(getattr(self._pipeline, "feature_extractor", None), "sampling_rate", 0)
        generates = self._pipeline.model.can_generate()
        forbidden = vars(transformers.GenerationConfig()).keys()
        self._reader = RequestReader(settings.task, rate, generates, forbidden)
        self._medium = settings.task.medium
        self._is_whisper = getattr(self._pipeline, "type", "") == "seq2seq_whisper"
        self._batch_size = config["max_batch_size"]
        self._batches = settings.task.batches and self._batch_size > 1 and self._ignores_padding()

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        return answer_each(requests, self._read, self._batch_key, self._run, self._failure)

    def _read(self, request: InferenceRequest) -> PipelineArguments:
        call = self._reader.read(request)
        if self._max_length and not call.is_empty:
            self._apply_max_length(call)
        return call

    def _batch_key(self, call: PipelineArguments) -> str | None:
        return repr((call.others, sorted(call.keywords.items()))) if self._can_batch(call) else None

    def _run(self, calls: list[PipelineArguments]) -> list[InferenceResponse]:
        subjects = [one for call in calls for one in as_list(call.subject)]
        if not subjects:
            return [response_of(call, []) for call in calls]
        if len(calls) > 1:
            return self._run_joined(calls, subjects)
        (call,) = calls
        if len(subjects) > 1 and self._can_batch(call):
            with contextlib.suppress(Exception):  # images of two sizes, say, may pass one by one
                return self._run_joined(calls, subjects)
        try:
            return [self._run_alone(call)]
        except (RuntimeError, IndexError) as error:
            raise self._too_long_error(call) or error from None

    def _apply_max_length(self, call: PipelineArguments) -> None:
        """As in KServe, a text that is read is cut to `max_length`, and a prompt must fit in it."""
        keywords = call.keywords
        if self._task_name == "fill-mask":
            keywords.setdefault("tokenizer_kwargs", {}).setdefault("truncation", True)
        elif self._task_name == "text-generation":
            options = keywords.pop("generate_kwargs", {}) | keywords
            room = self._max_length - self._prompt_length(call.subject)
            usual = self._pipeline.model.generation_config.max_new_tokens or _DEFAULT_NEW_TOKENS
            wanted = options.setdefault("max_new_tokens", max(1, min(room, usual)))
            if wanted > room:
                raise ValueError(
                    f"the model's max_length is {self._max_length} tokens, but the prompt has "
                    f"{self._max_length - room} and max_new_tokens is {wanted}"
                )
            call.keywords = options
        elif self._task_name not in ("token-classification", "zero-shot-classification"):
            keywords.setdefault("truncation", True)  # those two always truncate

    def _prompt_length(self, subject: Any) -> int:
        """In tokens, of the longest prompt or chat."""
        tokenizer = self._pipeline.tokenizer
        if isinstance(subject, str):
            return len(tokenizer(subject)["input_ids"])
        if not isinstance(subject, list):
            raise ValueError(f"the model takes a text or a chat, not {type(subject).__name__}")
        if isinstance(subject[0], dict):
            chat = tokenizer.apply_chat_template(
                subject, add_generation_prompt=True, return_dict=True
            )
            return len(chat["input_ids"])
        return max(map(self._prompt_length, subject))

    def _run_alone(self, call: PipelineArguments) -> InferenceResponse:
        args = [] if call.subject is None else [call.subject, *call.others]
        is_long = self._is_whisper and not self._fits_window(call)
        if is_long and "chunk_length_s" not in call.keywords:
            call.keywords.setdefault("return_timestamps", True)  # or Whisper refuses it
        return response_of(call, self._pipeline(*args, **call.keywords))

    def _too_long_error(self, call: PipelineArguments) -> ValueError | None:
        """A clear error if a text is too long, since the model's own mentions only tensor sizes."""
        tokenizer = self._pipeline.tokenizer
        for one in as_list(call.subject) if self._medium == "text" else ():
            if isinstance(one, str) or _is_text_object(one):
                tokens = tokenizer(one) if isinstance(one, str) else tokenizer(**one)
                if (count := len(tokens["input_ids"])) > tokenizer.model_max_length:
                    return ValueError(
                        f"a text has {count} tokens, but the most is {tokenizer.model_max_length}; "
                        "shorten it, or add the input 'truncation' as true"
                    )
        return None

    def _run_joined(
        self, calls: list[PipelineArguments], subjects: list[Any]
    ) -> list[InferenceResponse]:
        others, keywords = copy.deepcopy((calls[0].others, calls[0].keywords))
        results = iter(self._pipeline(subjects, *others, **keywords, batch_size=self._batch_size))
        responses = []
        for call in calls:
            own = [next(results) for _ in as_list(call.subject)]
            # Alone, fill-mask answers a list of one as it does a bare subject.
            is_bare = len(own) == 1 and (
                self._task_name == "fill-mask" or not isinstance(call.subject, list)
            )
            responses.append(response_of(call, own[0] if is_bare else own))
        return responses

    def _can_batch(self, call: PipelineArguments) -> bool:
        if not self._batches or call.is_empty:
            return False
        subjects = as_list(call.subject)
        if self._medium == "image":
            return all(map(is_image, subjects))
        if self._medium == "text":
            # A blank text may have no tokens, which fails alone and would pass when padded.
            texts = (one["text"] if _is_text_object(one) else one for one in subjects)
            return all(isinstance(text, str) and text.strip() for text in texts)
        options = call.keywords.keys() | call.keywords.get("generate_kwargs", {}).keys()
        return options <= {"generate_kwargs", "language", "task"} and self._fits_window(call)

    def _fits_window(self, call: PipelineArguments) -> bool:
        """Whisper pads such clips to one length, whether or not they share a batch."""
        window = self._pipeline.feature_extractor.n_samples
        clips = as_list(call.subject)
        return all(isinstance(one, np.ndarray) and one.size <= window for one in clips)

    def _ignores_padding(self) -> bool:
        """Whether padding leaves a short input's results unchanged. For text, this runs a test."""
        model, tokenizer = self._pipeline.model, self._pipeline.tokenizer
        if self._medium != "text":
            return self._medium == "image" or self._is_whisper
        if _depends_on_padded_length(model.config):
            return False

        def first_logits(*texts: str) -> Any:
            tokens = tokenizer(list(texts), padding=len(texts) > 1, return_tensors="pt")
            return model(**tokens.to(model.device)).logits[0].float()

        try:
            with torch.inference_mode():
                alone, padded = first_logits("one two"), first_logits("one two", "one " * 12)
            if torch.allclose(alone, padded[: len(alone)], rtol=1e-4, atol=1e-4):
                return True
        except Exception:  # it has no padding token, say
            log.debug("model %r cannot pad", self._name, exc_info=True)
        log.info("model %r runs one text at a time, as padding would change it", self._name)
        return False

    def _failure(self, error: Exception) -> InferenceResponse:
        if isinstance(error, ValueError | TypeError | transformers.pipelines.PipelineException):
            code, why = TritonError.INVALID_ARG, str(error)
        else:
            log.error("model %r failed", self._name, exc_info=error)
            code, why = TritonError.INTERNAL, f"{type(error).__name__}: {error}"
        why = why.encode(errors="backslashreplace").decode()  # JSON can hold a lone surrogate
        return InferenceResponse(error=TritonError(f"model {self._name!r}: {why}", code))


def _depends_on_padded_length(config: Any) -> bool:
    """Such a model changes its attention past some length, which a short test cannot show."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    return getattr(config, "attention_type", None) == "block_sparse" or (
        rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope")
    )


def _is_text_object(subject: Any) -> bool:
    """Whether it is a dict with `text`, such as a transcript, that a classifier can take."""
    return (
        isinstance(subject, dict)
        and {"text"} <= subject.keys() <= {"text", "text_pair"}
        and all(isinstance(one, str) for one in subject.values())
    )
