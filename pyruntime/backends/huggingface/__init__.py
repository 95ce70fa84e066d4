"""The `huggingface` backend."""
