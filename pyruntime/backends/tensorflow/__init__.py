"""The `tensorflow` backend."""

import os

from pyruntime.backends.common.builtin_backend import require_extra

require_extra("TensorFlow models", "tensorflow", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # read as it is imported
