"""Found on `sys.path`, which `multiprocessing` and joblib pass on to a model's children."""

import sys

from pyruntime.backends import python_utils

sys.modules[__name__] = python_utils
