"""The result of matching two images."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from s3match import geometry
from s3match.storage import FilePath, atomic

if TYPE_CHECKING:
    from s3match.features import Features

FORMAT = 1
SUFFIXES = (".csv", ".npz", ".json")
_ARRAYS = {"points_a": (np.float32, 2), "points_b": (np.float32, 2), "scores": (np.float32,), "indices": (np.int64, 2)}
_CSV_HEADER = "x_a,y_a,x_b,y_b,score,index_a,index_b"


class Found(NamedTuple):
    """Matches as the pipeline leaves them, in no order."""

    indices: np.ndarray
    points_a: np.ndarray
    points_b: np.ndarray
    scores: np.ndarray
    solver: str

    @classmethod
    def nothing(cls, solver: str) -> "Found":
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
    features: "tuple[Features, Features] | None" = field(default=None, repr=False)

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
        from s3match.plotting import plot_matches

        if self.features is None:
            raise ValueError("matches loaded from a file hold no pixels to plot")
        plot_matches(self, *self.features, path)

    def save(self, path: FilePath) -> None:
        """As CSV, NPZ or JSON, by the suffix."""
        suffix, arrays = check_suffix(path), {name: getattr(self, name) for name in _ARRAYS}
        about = {"format": FORMAT, "solver": self.solver, "pixel": self.pixel}
        with atomic(path) as temporary, temporary.open("wb") as file:
            if suffix == ".npz":
                np.savez(file, allow_pickle=False, **about, **arrays)
            elif suffix == ".json":
                file.write(json.dumps(about | {name: array.tolist() for name, array in arrays.items()}).encode())
            else:
                np.savetxt(file, np.column_stack(list(arrays.values())), "%.9g", ",", header=_CSV_HEADER, comments="")

    @classmethod
    def load(cls, path: FilePath) -> "Matches":
        """A file that `save` wrote. CSV does not hold the solver's name."""
        from zipfile import BadZipFile

        suffix = check_suffix(path)
        with Path(path).open("rb") as file:
            try:
                if suffix == ".csv":
                    stored = _read_csv(file.read().decode("utf-8-sig").splitlines())
                else:
                    stored = dict(np.load(file)) if suffix == ".npz" else json.load(file)
                version = int(stored["format"])
                if version <= FORMAT:
                    count = len(stored["scores"])
                    arrays = {
                        name: np.asarray(stored[name], dtype).reshape(count, *shape)
                        for name, (dtype, *shape) in _ARRAYS.items()
                    }
                    return cls(**arrays, solver=str(stored["solver"]), pixel=float(stored["pixel"]), features=None)
            except (ValueError, KeyError, TypeError, IndexError, EOFError, BadZipFile) as error:
                raise ValueError(f"{path} is damaged, or is not an s3match matches file") from error
        raise ValueError(f"{path} has matches format {version}, newer than {FORMAT}: upgrade s3match")


def _read_csv(lines: list[str]) -> dict[str, object]:
    """The header line identifies the format."""
    if lines[0] != _CSV_HEADER:
        raise ValueError("unknown header")
    table = np.array([line.split(",") for line in lines[1:] if line], float).reshape(-1, 7)
    arrays = dict(zip(_ARRAYS, np.split(table, [2, 4, 5], axis=1), strict=True))
    return {"format": 1, "solver": "unknown", "pixel": 1.0, **arrays}
