"""Turns a model repository into running models. Nothing here is on a request's path.

A load starts in `manager`. `loader` reads each model from its `sources` into a `model_spec`,
`load_transaction` has `version_loader` start the workers, and `lifecycle` switches to them.
"""
