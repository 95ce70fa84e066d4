"""Where a configuration came from, so that a message about it can say so."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from pyruntime.config.errors import ConfigError, at
from pyruntime.config.outline import Node, outline


@dataclass(frozen=True)
class Origin:
    label: str  # the file, as the user knows it
    text: str | None = None  # None if there is no file

    def explain(self, error: Exception) -> str:
        """The error's message, with a file and a line for each problem in the configuration."""
        if isinstance(error, ConfigError) and error.problems:
            return "\n".join(self.locate(error.problems))
        return str(error)

    def locate(self, problems: Iterable[str]) -> list[str]:
        lines = []
        for problem in map(at, problems):
            position = problem.position
            if not position and self.text is not None:
                start = self._outline.find(problem.field).start
                position = ":" + str(self.text.count("\n", 0, start) + 1)
            lines.append(f"{self.label}{position}: {problem}")
        return lines

    @functools.cached_property
    def _outline(self) -> Node:
        return outline(self.text or "")
