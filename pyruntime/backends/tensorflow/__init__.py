"""The `tensorflow` backend."""
