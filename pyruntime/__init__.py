"""A low-latency server for multi-model inference pipelines."""

import pkgutil

# In a checkout this folder shadows an installed copy, which has the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)
