"""The options that `reconstruct` and `export` share."""

import os
from dataclasses import dataclass
from numbers import Integral

PAIRINGS = ("auto", "exhaustive", "retrieval", "sequential")
CAMERA_MODES = ("auto", "single", "per-folder", "per-image")
CAMERA_MODELS = ("SIMPLE_RADIAL", "SIMPLE_PINHOLE", "PINHOLE", "RADIAL", "OPENCV", "OPENCV_FISHEYE")
MAPPERS = ("incremental", "global")
FORMATS = ("colmap", "hloc")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"unknown {name} {value!r}: choose from {', '.join(choices)}")


@dataclass(frozen=True)
class Options:
    pairs: str | os.PathLike[str] = "auto"  # one of PAIRINGS, or a file with two names a line
    neighbours: int | None = None  # partners of each image, in retrieval and sequential pairing
    masks: str | os.PathLike[str] | None = None  # a folder with a mask for each image, or one mask for all
    intrinsics: str | os.PathLike[str] | None = None
    cameras: str = "auto"
    camera_model: str = "SIMPLE_RADIAL"
    overwrite: bool = False
    ray: str | None = None  # a cluster's address
    progress: bool = False
    preset: str = "balanced"
    device: str | None = None
    weights: str | os.PathLike[str] | None = None
    max_keypoints: int | None = None
    max_size: int | None = None

    def __post_init__(self) -> None:
        check_choice("camera mode", self.cameras, CAMERA_MODES)
        check_choice("camera model", self.camera_model, CAMERA_MODELS)
        if self.pairs not in PAIRINGS and not os.path.exists(self.pairs):  # noqa: PTH110
            raise ValueError(f"pairs must be one of {', '.join(PAIRINGS)} or a file, and there is no {self.pairs}")
        if self.neighbours is not None and (not isinstance(self.neighbours, Integral) or self.neighbours < 1):
            raise ValueError(f"neighbours must be a whole number from 1, not {self.neighbours!r}")
