"""The entry point of `python -m pyruntime.verify`."""

import sys

from pyruntime.tools.verify.command import main

if __name__ == "__main__":
    sys.exit(main())
