"""Found on `sys.path`, which `multiprocessing` and joblib pass on to a model's children."""

import sys

from pyruntime.backends.python import pb_utils

sys.modules[__name__] = pb_utils
