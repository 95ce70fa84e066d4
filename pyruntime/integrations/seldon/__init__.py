"""Seldon Core 2: Pipelines, Models and their routes."""
