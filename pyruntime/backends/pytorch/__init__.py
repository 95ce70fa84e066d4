"""The `pytorch` backend."""
