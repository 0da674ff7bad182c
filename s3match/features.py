"""What is kept of one image: its pool of keypoints, their descriptions, and grey pixels for retries and refinement."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from s3match.coordinates import transform
from s3match.devices import inference
from s3match.storage import FilePath, load_tensors, save_tensors

FORMAT = 1


class View(NamedTuple):
    """An image's keypoints as the network describes them in one resized or warped copy."""

    points: Tensor  # (N, 2) in the view's px
    logits: Tensor  # (N,) of the keypoints' scores
    descriptors: Tensor  # (N, S, D) at S scales
    coarse: Tensor  # (C, h, w) the deepest level at the smallest scale
    to_coarse: np.ndarray  # (3, 3) from the view to that scale's px
    to_view: np.ndarray  # (3, 3) from the original's px
    side: int  # px, the view's longer side


@dataclass(frozen=True, eq=False)
class Features:
    view: View
    grey: Tensor  # (h, w) uint8 in the view's frame
    detail: np.ndarray | None  # a finer uint8 copy of a large photo, reduced by the whole number `reduction`
    reduction: int
    mask: np.ndarray | None  # (H, W) bool
    size: tuple[int, int]  # width and height of the upright original
    network: str  # the fingerprint of the weights that made them

    def __len__(self) -> int:
        return len(self.view.points)

    def __repr__(self) -> str:
        return f"<{len(self)} keypoints of a {self.size[0]} x {self.size[1]} image, by network {self.network}>"

    @property
    def nbytes(self) -> int:
        parts = self.view.descriptors, self.view.coarse, self.grey, self.detail, self.mask
        return sum(part.nbytes for part in parts if part is not None)

    @property
    def keypoints(self) -> np.ndarray:
        """(N, 2) as (x, y) in the upright original's px, best first."""
        with inference(self.view.points.device):
            return transform(np.linalg.inv(self.view.to_view), self.view.points).numpy(force=True)

    @property
    def scores(self) -> np.ndarray:
        """(N,) the keypoints' quality, in 0-1."""
        return self.view.logits.sigmoid().numpy(force=True)

    @property
    def descriptors(self) -> np.ndarray:
        """(N, D) of unit length, averaged over the scales."""
        return torch.nn.functional.normalize(self.view.descriptors.float().sum(1), dim=1).numpy(force=True)

    def save(self, path: FilePath) -> None:
        view = self.view
        # bfloat16 has no NumPy type, so its bits are stored.
        tensors = {"points": view.points, "logits": view.logits, "grey": self.grey}
        tensors |= {"descriptors": view.descriptors.view(torch.int16), "coarse": view.coarse.view(torch.int16)}
        arrays = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
        arrays |= {"to_coarse": view.to_coarse, "to_view": view.to_view}
        if self.detail is not None:
            arrays["detail"] = self.detail
        if self.mask is not None:
            arrays["mask"] = np.packbits(self.mask, axis=1)
        settings = {"size": self.size, "reduction": self.reduction, "network": self.network}
        save_tensors(path, "features", FORMAT, arrays, settings)

    @classmethod
    def load(cls, path: FilePath) -> Features:
        arrays, settings = load_tensors(path, "features", FORMAT)
        try:
            _check_layout(arrays, settings)
            points, logits, grey = (torch.from_numpy(arrays[name]) for name in ("points", "logits", "grey"))
            descriptors, coarse = (torch.from_numpy(arrays[n]).view(torch.bfloat16) for n in ("descriptors", "coarse"))
            view = View(points, logits, descriptors, coarse, arrays["to_coarse"], arrays["to_view"], max(grey.shape))
            width, height = settings["size"]
            mask = np.unpackbits(arrays["mask"], axis=1, count=width).view(bool) if "mask" in arrays else None
            detail = arrays.get("detail")
            return cls(view, grey, detail, settings["reduction"], mask, (width, height), settings["network"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: its features are incomplete or inconsistent") from error


def _check_layout(arrays: dict[str, np.ndarray], settings: dict[str, Any]) -> None:
    count, (width, height) = len(arrays["points"]), settings["size"]
    if not all(isinstance(number, int) and number > 0 for number in (width, height, settings["reduction"])):
        raise ValueError("bad sizes")
    layout: dict[str, tuple[type, tuple[int | None, ...]]] = {
        "points": (np.float32, (count, 2)),
        "logits": (np.float32, (count,)),
        "descriptors": (np.int16, (count, None, None)),
        "coarse": (np.int16, (None, None, None)),
        "to_coarse": (np.float64, (3, 3)),
        "to_view": (np.float64, (3, 3)),
        "grey": (np.uint8, (None, None)),
        "detail": (np.uint8, (None, None)),
        "mask": (np.uint8, (height, -(-width // 8))),
    }
    for name in layout.keys() & arrays.keys():
        array, (dtype, shape) = arrays[name], layout[name]
        fits = all(size > 0 if want is None else size == want for size, want in zip(array.shape, shape, strict=True))
        if not fits or array.dtype != dtype or (array.dtype.kind == "f" and not np.isfinite(array).all()):
            raise ValueError(f"bad {name}")
