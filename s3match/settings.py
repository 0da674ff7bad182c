"""Settings and their named presets."""

from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

MAX_KEYPOINTS = 32768
MAX_SIZE = 8192  # px
GRAPH_SHARE, SMALLEST_GRAPH = 0.4, 320
SOLVERS = ("auto", "scgm", "spectral", "nearest")


@dataclass(frozen=True)
class Settings:
    max_keypoints: int = 2560  # of an image
    max_size: int = 768  # px, the longer side that the network sees
    scales: tuple[float, ...] = (1.0, 0.6)  # of that size, at which keypoints are found and described
    int8: bool = True  # extract in 8-bit integers, on x86 processors
    attention: bool = True
    refine: bool = True
    align: bool = True  # match again in aligned views when the first pass finds a turn, zoom or tilt
    search: int = 1  # when the first pass fails: 0 gives up, 1 tries turns, zooms and tilts, 2 also combines them
    growth_rounds: int = 1
    facets: int = 0  # further surfaces of a pair that each get an aligned pass
    min_score: float = 0.5  # a match that is less likely to be right is left out

    def __post_init__(self) -> None:
        limits = {
            "max_keypoints": (64, MAX_KEYPOINTS),
            "max_size": (64, MAX_SIZE),
            "search": (0, 2),
            "growth_rounds": (0, 10),
            "facets": (0, 8),
        }
        for name, (least, most) in limits.items():
            value = getattr(self, name)
            if not isinstance(value, Integral) or not least <= int(value) <= most:
                raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
            object.__setattr__(self, name, int(value))
        if not isinstance(self.min_score, Real) or not 0 <= self.min_score <= 1:
            raise ValueError(f"min_score must be a number from 0 to 1, not {self.min_score!r}")
        object.__setattr__(self, "min_score", float(self.min_score))
        object.__setattr__(self, "scales", tuple(map(float, self.scales)))
        if not self.scales or not all(0.1 <= scale <= 2 for scale in self.scales):
            raise ValueError(f"scales must be one or more factors from 0.1 to 2, not {self.scales!r}")

    @property
    def graph_keypoints(self) -> int:
        """How many of an image's keypoints attention selects for the graph. Growth reaches the rest."""
        return max(int(GRAPH_SHARE * self.max_keypoints), min(self.max_keypoints, SMALLEST_GRAPH))


PRESETS = {
    "fast": Settings(max_keypoints=640, max_size=512, scales=(0.625,), search=0, min_score=0),
    "balanced": Settings(),
    "accurate": Settings(
        max_keypoints=5120, max_size=1024, scales=(1.0, 0.7, 0.45), search=2, growth_rounds=2, facets=2
    ),
}


def resolve_settings(preset: str, **overrides: Any) -> Settings:
    """A preset with some fields replaced; None keeps the preset's value."""
    if preset not in PRESETS:
        raise ValueError(f"unknown preset {preset!r}: choose from {', '.join(PRESETS)}")
    known = [field.name for field in fields(Settings)]
    if unknown := set(overrides) - set(known):
        raise ValueError(f"unknown setting {min(unknown)!r}: choose from {', '.join(known)}")
    return replace(PRESETS[preset], **{name: value for name, value in overrides.items() if value is not None})
