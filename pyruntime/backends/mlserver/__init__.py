"""The `mlserver` backend."""
