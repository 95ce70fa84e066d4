"""The `sklearn` backend."""
