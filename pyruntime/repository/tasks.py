"""The old path of `off_loop`, until its last importer has moved."""

from pyruntime.common.tasks import off_loop

__all__ = ["off_loop"]
