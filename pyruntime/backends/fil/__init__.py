"""Triton's `fil` backend, for forests. Which library it needs depends on the model's format."""
