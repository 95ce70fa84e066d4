"""Sets up `sys.path` in a model's own environment, in which pyruntime need not be installed.

Python runs it at start-up, in that environment's fork server and in each process that a model
starts, because `supervisor/process.py` puts this folder on PYTHONPATH. It does nothing in any other
interpreter that a model starts, and must stay valid in old versions of Python.
"""

import contextlib
import importlib.util
import json
import os
import site
import sys
from pathlib import Path

_HERE = Path(__file__).parent


def _enter(packages: str, servers_packages: "list[str]", pyruntime_folders: "list[str]") -> None:
    site.addsitedir(packages)
    sys.path[:] = [one for one in sys.path if one not in servers_packages] + servers_packages
    # The server's own copy, even if the environment has another.
    spec = importlib.util.spec_from_file_location(
        "pyruntime", _HERE.parents[1] / "__init__.py", submodule_search_locations=pyruntime_folders
    )
    assert spec
    sys.modules["pyruntime"] = importlib.util.module_from_spec(spec)


def _run_shadowed() -> None:
    """The `sitecustomize` that Python would have found otherwise."""
    this = sys.modules.pop(__name__)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


sys.path[:] = [one for one in sys.path if Path(one) != _HERE]
_setting = json.loads(os.environ.get("PYRUNTIME_ENVIRONMENT", "{}"))
if _setting.pop("interpreter", None) == [str(Path(sys.executable).parent), *sys.version_info[:2]]:
    _enter(**_setting)
_run_shadowed()
