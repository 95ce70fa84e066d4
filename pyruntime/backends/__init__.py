"""Backends: each runs one kind of model inside a worker process."""
