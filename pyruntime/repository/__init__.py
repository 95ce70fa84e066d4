"""Turns a model repository into running models. Nothing here is on a request's path."""
