"""An engine's tensors and optimization profiles, as plain data that needs no TensorRT import."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pyruntime.backends.common.arrays import Shape, Shapes
from pyruntime.backends.common.signature import ModelSignature


@dataclass(frozen=True)
class ShapeRange:
    """The bounds of an input's shape in one profile, or of a shape tensor's values."""

    min_shape: Shape
    opt_shape: Shape
    max_shape: Shape

    def contains(self, sizes: Shape) -> bool:
        return len(sizes) == len(self.min_shape) and all(
            low <= size <= high
            for low, size, high in zip(self.min_shape, sizes, self.max_shape, strict=True)
        )


@dataclass(frozen=True)
class Profile:
    index: int
    ranges: dict[str, ShapeRange]  # by input

    def contains(self, sizes: Shapes) -> bool:
        return all(self.ranges[name].contains(one) for name, one in sizes.items())

    def distance(self, sizes: Shapes) -> int:
        """How far `sizes` are from those that the profile was tuned for."""
        return sum(
            abs(size - opt_shape)
            for name, one in sizes.items()
            for size, opt_shape in zip(one, self.ranges[name].opt_shape, strict=True)
        )

    @property
    def max_rows(self) -> int:
        return min(
            (one.max_shape[0] if one.max_shape else 0 for one in self.ranges.values()), default=0
        )

    def __str__(self) -> str:
        ranges = (
            f"{name!r} from {list(one.min_shape)} to {list(one.max_shape)}"
            for name, one in self.ranges.items()
        )
        return f"profile {self.index} takes {', '.join(ranges)}"


def nearest_profile(profiles: Sequence[Profile], sizes: Shapes) -> Profile | None:
    fitting = (profile for profile in profiles if profile.contains(sizes))
    return min(fitting, key=lambda profile: profile.distance(sizes), default=None)


@dataclass(frozen=True)
class EngineInfo:
    signature: ModelSignature
    shape_tensors: frozenset[str]  # tensors whose values are shapes, which live on the host
    profiles: list[Profile]
