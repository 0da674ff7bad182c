"""The result of matching two images."""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from s3match import geometry
from s3match.plotting import Backdrop, plot_matches
from s3match.storage import FilePath, atomic, check_target, check_version

FORMAT = 1
SUFFIXES = (".csv", ".npz", ".json")
_ARRAYS = {"points_a": ("f4", [2]), "points_b": ("f4", [2]), "scores": ("f4", []), "indices": ("i8", [2])}
_CSV_HEADER = "x_a,y_a,x_b,y_b,score,index_a,index_b"


class Found(NamedTuple):
    """Matches as the pipeline leaves them, in no order."""

    indices: np.ndarray
    points_a: np.ndarray
    points_b: np.ndarray
    scores: np.ndarray
    solver: str

    @classmethod
    def nothing(cls, solver: str) -> Found:
        points = np.zeros((0, 2), np.float32)
        return cls(points.astype(np.int64), points, points, points[:, 0], solver)


def check_suffix(path: FilePath) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} should end in one of {', '.join(SUFFIXES)}")
    return suffix


@dataclass(frozen=True, eq=False)
class Matches:
    """K one-to-one matches, best first. Points are (x, y) in the upright originals, the first pixel centred on 0."""

    points_a: np.ndarray  # (K, 2)
    points_b: np.ndarray  # (K, 2)
    scores: np.ndarray  # (K,) the probability that a match is right
    indices: np.ndarray  # (K, 2) into the two images' Features.keypoints
    solver: str
    pixel: float = 1.0  # original px for each px that the network saw, which scales the default thresholds
    backdrops: tuple[Backdrop, Backdrop] | None = None
    inputs: tuple[Path, ...] = ()  # the files that were read, which `plot` and `save` refuse to replace

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        return f"<{len(self)} matches, by {self.solver}>"

    def homography(self, threshold: float | None = None) -> geometry.Model | None:
        """The homography from a to b. `threshold` is in px: by default 2, and more for large photos."""
        return geometry.homography(self.points_a, self.points_b, 2 * self.pixel if threshold is None else threshold)

    def fundamental(self, threshold: float | None = None) -> geometry.Model | None:
        """F with bᵀFa = 0. `threshold` is in px: by default 1, and more for large photos."""
        return geometry.fundamental(self.points_a, self.points_b, self.pixel if threshold is None else threshold)

    def relative_pose(self, K_a: ArrayLike, K_b: ArrayLike, threshold: float | None = None) -> geometry.Pose | None:
        """The motion from camera a to camera b, given their 3 x 3 intrinsics. `threshold` is as for `fundamental`."""
        threshold = self.pixel if threshold is None else threshold
        return geometry.relative_pose(self.points_a, self.points_b, K_a, K_b, threshold)

    def plot(self, path: FilePath) -> None:
        """Draw the matches between the two images, in the image format that `path` names."""
        if self.backdrops is None:
            raise ValueError("matches loaded from a file hold no pixels to plot")
        check_target(path, self.inputs)
        plot_matches(self.backdrops[0], self.points_a, self.backdrops[1], self.points_b, path)

    def save(self, path: FilePath) -> None:
        """As CSV, NPZ or JSON, by the suffix."""
        check_target(path, self.inputs)
        suffix, arrays = check_suffix(path), {name: getattr(self, name) for name in _ARRAYS}
        about: dict[str, Any] = {"format": FORMAT, "solver": self.solver, "pixel": self.pixel}
        with atomic(path) as temporary, temporary.open("wb") as file:
            if suffix == ".npz":
                np.savez(file, allow_pickle=False, **about, **arrays)
            elif suffix == ".json":
                file.write(json.dumps(about | {name: array.tolist() for name, array in arrays.items()}).encode())
            else:
                np.savetxt(file, np.column_stack(list(arrays.values())), "%.9g", ",", header=_CSV_HEADER, comments="")

    @classmethod
    def load(cls, path: FilePath) -> Matches:
        """A file that `save` wrote. CSV holds neither `solver` nor `pixel`."""
        suffix, data = check_suffix(path), Path(path).read_bytes()
        try:
            if suffix == ".csv":
                stored = _read_csv(data.decode("utf-8-sig").splitlines())
            else:
                stored = dict(np.load(io.BytesIO(data), allow_pickle=False)) if suffix == ".npz" else json.loads(data)
            version = int(stored["format"])
            fields = _fields(stored) if version <= FORMAT else {}
        except Exception as error:  # zipfile, zlib, NumPy and json each have their own
            raise ValueError(f"{path} is damaged, or is not an s3match matches file") from error
        check_version(path, "matches", version, FORMAT)
        return cls(**fields)


def _fields(stored: dict[str, Any]) -> dict[str, Any]:
    count, pixel = len(stored["scores"]), float(stored["pixel"])
    fields: dict[str, Any] = {"solver": str(stored["solver"]), "pixel": pixel}
    for name, (dtype, shape) in _ARRAYS.items():
        values = np.asarray(stored[name], float).reshape(count, *shape)
        if not (np.abs(values) < 2**31).all() or not 0 < pixel < np.inf:
            raise ValueError("a number is out of range")
        fields[name] = values.astype(dtype)
    return fields


def _read_csv(lines: list[str]) -> dict[str, Any]:
    """The header line identifies the format."""
    if lines[0] != _CSV_HEADER:
        raise ValueError("unknown header")
    rows = [line.split(",") for line in lines[1:] if line.strip()]
    table = np.array(rows, float).reshape(len(rows), 7)
    arrays = dict(zip(_ARRAYS, np.split(table, [2, 4, 5], axis=1), strict=True))
    return {"format": 1, "solver": "unknown", "pixel": 1.0, **arrays}
