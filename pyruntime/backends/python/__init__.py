"""The `python` backend."""
