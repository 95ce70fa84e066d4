"""Turns each text into the token ids that MiniLM reads."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer

MAX_TOKENS = 256

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TritonPythonModel:
    def initialize(self, args):
        path = Path(__file__).with_name("tokenizer.json")
        if not path.exists():
            raise pb_utils.TritonModelException(f"found no {path}; run download.py first")
        self.tokenizer = Tokenizer.from_file(str(path))
        self.tokenizer.enable_truncation(MAX_TOKENS)
        self.tokenizer.enable_padding()  # to the longest text of the request

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        column = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()
        try:
            texts = [data.decode() for data in column.flat]
        except UnicodeDecodeError as error:
            refusal = pb_utils.TritonError(
                f"TEXT must be UTF-8: {error}", pb_utils.TritonError.INVALID_ARG
            )
            return pb_utils.InferenceResponse(error=refusal)
        encodings = self.tokenizer.encode_batch(texts)
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor(name, np.array([getattr(e, field) for e in encodings], np.int64))
                for name, field in FIELDS.items()
            ]
        )
