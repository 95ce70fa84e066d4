"""Serving as a SageMaker endpoint."""
