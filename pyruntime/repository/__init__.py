"""Turns a model repository into running models. Nothing here is on a request's path.

A load starts in `manager`. `loader` reads each model from its `sources` into a `model_spec` and has
`version_loader` start the workers. Then `lifecycle` switches to them.
"""
