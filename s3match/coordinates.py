"""All coordinate arithmetic. Points are (x, y), and the first pixel is centred on (0, 0)."""

import numpy as np
import torch
from torch import Tensor

from s3match.devices import upload


def transform(homography: Tensor | np.ndarray, points: Tensor) -> Tensor:
    """`points` (..., N, 2) mapped by `homography` (..., 3, 3)."""
    homography = upload(homography, points.device, points.dtype)
    # Not a matrix product, which a program may have set to round to 10 bits.
    along_x, along_y, origin = homography[..., None, :, :].unbind(-1)
    mapped = points[..., :1] * along_x + points[..., 1:] * along_y + origin
    return mapped[..., :2] / mapped[..., 2:]


def scaling(x: float, y: float) -> np.ndarray:
    """The map (3, 3) of a resize by these factors, which keeps the image's outer corner (-0.5, -0.5) in place."""
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def fit_canvas(linear: np.ndarray, width: int, height: int) -> tuple[np.ndarray, tuple[int, int]]:
    """The affine map (3, 3) with this `linear` part (2, 2) that puts a whole image on a canvas, and its size."""
    corners = (np.array([[0, 0], [width, 0], [0, height], [width, height]]) - 0.5) @ linear.T
    affine = np.eye(3)
    affine[:2, :2], affine[:2, 2] = linear, -0.5 - corners.min(0)
    canvas_width, canvas_height = np.ceil(np.ptp(corners, axis=0) - 1e-6).clip(1).astype(int).tolist()
    return affine, (canvas_width, canvas_height)


def rotation(degrees: float) -> np.ndarray:
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cosine, -sine], [sine, cosine]])


def turn_of(linear: Tensor) -> Tensor:
    """The degrees of the rotation nearest to each map (..., 2, 2)."""
    return torch.atan2(linear[..., 1, 0] - linear[..., 0, 1], linear[..., 0, 0] + linear[..., 1, 1]).rad2deg()


def to_stored(points: np.ndarray, orientation: int, width: int, height: int) -> np.ndarray:
    """Upright `points` (N, 2) in the frame of a file's stored pixels, given their size and EXIF orientation."""
    if orientation >= 5:
        points = points[:, ::-1]
    mirrored = [orientation in (2, 3, 7, 8), orientation in (3, 4, 6, 7)]
    return np.where(mirrored, np.array([width - 1, height - 1], points.dtype) - points, points)
