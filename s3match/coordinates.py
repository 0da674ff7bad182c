"""All coordinate arithmetic. Points are (x, y), and the first pixel is centred on (0, 0)."""

from torch import Tensor


def transform(homography: Tensor, points: Tensor) -> Tensor:
    """`points` (..., N, 2) mapped by `homography` (..., 3, 3)."""
    mapped = points @ homography[..., :2].mT + homography[..., None, :, 2]
    return mapped[..., :2] / mapped[..., 2:]
