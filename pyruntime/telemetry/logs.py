"""The log's format."""

from __future__ import annotations

import logging

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029]
_ESCAPES = {code: repr(chr(code))[1:-1] for code in _CONTROLS} | {
    ord("\n"): "\n  ",
    ord("\t"): "\t",
}


class _Formatter(logging.Formatter):
    """Messages quote users' text, which can neither pose as a record nor drive a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return super().format(record).translate(_ESCAPES)


def configure() -> None:
    """Sends the server's records, and other libraries' warnings, to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger().addHandler(handler)
    logging.getLogger("pyruntime").setLevel(logging.INFO)
