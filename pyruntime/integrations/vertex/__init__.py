"""Serving as a Vertex AI custom container."""
