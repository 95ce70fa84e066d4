"""What embed and rerank share: English prose, and a tokenizer's tensors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from real.pipelines.base import Array, Tensor

TOKENS = [Tensor(one, "INT64", (-1,)) for one in ("input_ids", "attention_mask", "token_type_ids")]
_MOST_TOKENS = 256


def sentences() -> list[str]:
    """Those of Python's language reference that hold no code, in their order."""
    from pydoc_data.topics import topics

    paragraphs = (one for _, topic in sorted(topics.items()) for one in topic.split("\n\n"))
    found = (one for text in paragraphs for one in re.split(r"(?<=\.) ", " ".join(text.split())))
    return [one for one in dict.fromkeys(found) if re.fullmatch(r"[A-Z][\w ,;'-]{20,}\.", one)]


def row(*texts: str) -> Array:
    return np.array([[one.encode() for one in texts]], object)


def load_tokenizer(files: Path) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(files / "tokenizer.json"))
    tokenizer.enable_truncation(_MOST_TOKENS)
    tokenizer.no_padding()
    return tokenizer


def padded(encodings: Sequence[Any]) -> list[Array]:
    """The tensors of TOKENS, as long as the longest encoding."""
    ids, mask, types = np.zeros((3, len(encodings), max(map(len, encodings))), np.int64)
    for i, one in enumerate(encodings):
        ids[i, : len(one)], mask[i, : len(one)], types[i, : len(one)] = one.ids, 1, one.type_ids
    return [ids, mask, types]
