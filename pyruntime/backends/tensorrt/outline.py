"""An engine's tensors and optimization profiles, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pyruntime.backends.common.signature import Signature
from pyruntime.backends.tensorrt.settings import Shape, Shapes


@dataclass(frozen=True)
class Range:
    """Of an input's shape, or of a shape tensor's values."""

    least: Shape
    best: Shape
    most: Shape

    def holds(self, sizes: Shape) -> bool:
        return len(sizes) == len(self.least) and all(
            low <= size <= high
            for low, size, high in zip(self.least, sizes, self.most, strict=True)
        )


@dataclass(frozen=True)
class Profile:
    index: int
    ranges: dict[str, Range]  # by input

    def holds(self, sizes: Shapes) -> bool:
        return all(self.ranges[name].holds(one) for name, one in sizes.items())

    def distance(self, sizes: Shapes) -> int:
        """From the sizes that the profile was tuned for."""
        return sum(
            abs(size - best)
            for name, one in sizes.items()
            for size, best in zip(one, self.ranges[name].best, strict=True)
        )

    @property
    def most_rows(self) -> int:
        return min((one.most[0] if one.most else 0 for one in self.ranges.values()), default=0)

    def __str__(self) -> str:
        ranges = (
            f"{name!r} from {list(one.least)} to {list(one.most)}"
            for name, one in self.ranges.items()
        )
        return f"profile {self.index} takes {', '.join(ranges)}"


def nearest(profiles: Sequence[Profile], sizes: Shapes) -> Profile | None:
    fitting = (profile for profile in profiles if profile.holds(sizes))
    return min(fitting, key=lambda profile: profile.distance(sizes), default=None)


@dataclass(frozen=True)
class Outline:
    signature: Signature
    shape_tensors: frozenset[str]  # tensors whose values are shapes, which live on the host
    profiles: list[Profile]
