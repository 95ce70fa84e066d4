"""The entry point of `python -m pyruntime.check`."""

import sys

from pyruntime.tools.check import main

if __name__ == "__main__":
    sys.exit(main())
