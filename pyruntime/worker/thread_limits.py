"""Divides the cores among a model's instances, since BLAS and OpenMP would each take them all."""

from __future__ import annotations

import os

from pyruntime.backends.base import Config
from pyruntime.backends.common.parameters import default_threads, instance_count
from pyruntime.common.cgroups import usable_cores

_VARIABLES = {"blas": "OPENBLAS_NUM_THREADS", "openmp": "OMP_NUM_THREADS"}


def limit_threads(config: Config) -> None:
    """Sets defaults before the model is imported. It or the environment may override them."""
    if any(map(os.environ.get, (*_VARIABLES.values(), "MKL_NUM_THREADS"))):
        return
    shares = {
        "blas": max(1, usable_cores() // instance_count(config)),
        "openmp": default_threads(config),  # PyTorch's pool is OpenMP's
    }
    limits = {api: most for api, most in shares.items() if most < len(os.sched_getaffinity(0))}
    if limits:
        import threadpoolctl

        threadpoolctl.threadpool_limits(limits)  # NumPy's is loaded already
        os.environ.update({_VARIABLES[api]: str(most) for api, most in limits.items()})
