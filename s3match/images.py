"""Whatever a user calls an image or a mask, as 8-bit pixels and a boolean mask."""

import os
from typing import NamedTuple

import cv2
import numpy as np
import torch
from PIL import Image

from s3match.decoding import ImageError, check_size, from_pillow, naming_damage, read_pixels
from s3match.storage import FilePath

ImageLike = FilePath | np.ndarray | Image.Image | torch.Tensor
FULL_SCALES = (1, 255, 65535)


class Grey(NamedTuple):
    pixels: np.ndarray  # (H, W) uint8
    mask: np.ndarray | None  # (H, W) bool; None keeps everything


def name_of(image: ImageLike, role: str) -> str:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else role


def _channels_last(image: ImageLike, role: str) -> np.ndarray:
    """Upright pixels (H, W, 1-4) at their own depth, possibly a view of the caller's data."""
    if isinstance(image, str | os.PathLike):
        return np.atleast_3d(read_pixels(image))
    if isinstance(image, Image.Image):
        check_size(*image.size, role)
        with naming_damage(getattr(image, "filename", "") or role):
            return np.atleast_3d(from_pillow(image))
    if not isinstance(image, np.ndarray | torch.Tensor):
        raise ImageError(f"{role} must be a path, an array, a Pillow image or a tensor, not {type(image).__name__}")
    is_tensor = isinstance(image, torch.Tensor)
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.dtype == torch.bfloat16 else image).numpy(force=True)
    if image.dtype.kind not in "buif":
        raise ImageError(f"{role} must hold real numbers, not {image.dtype}")
    pixels = image[0] if image.ndim == 4 and len(image) == 1 else image[..., None] if image.ndim == 2 else image
    if image.ndim > 2 and pixels.ndim == 3 and len(pixels) in (1, 3, 4) and (is_tensor or pixels.shape[2] > 4):
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4:
        raise ImageError(f"{role} has shape {image.shape}; expected (H, W), or 1, 3 or 4 channels first or last")
    check_size(pixels.shape[1], pixels.shape[0], role)
    return pixels


def _split_alpha(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Colour channels, and the pixels that are neither fully transparent nor NaN (None for all)."""
    keep = None
    if pixels.shape[2] in (2, 4):
        pixels, keep = pixels[..., :-1], pixels[..., -1] > 0
    if pixels.dtype.kind == "f" and not (finite := np.isfinite(pixels)).all():
        keep = finite.all(2) if keep is None else keep & finite.all(2)
    return pixels, None if keep is None or keep.all() else keep


def _white_and_black(pixels: np.ndarray, keep: np.ndarray | None) -> tuple[float, float]:
    """The values to show as white and black: a usual full scale if the data fill one, or else their own range."""
    step = max(1, round((pixels.shape[0] * pixels.shape[1] / 16384) ** 0.5))
    values = pixels[::step, ::step] if keep is None else pixels[::step, ::step][keep[::step, ::step]]
    if not values.size:
        return 1.0, 0.0
    low, high = np.percentile(values.astype(np.float32), [0.2, 99.8]).tolist()
    for full in FULL_SCALES:
        if low > -0.1 * full and high < 1.1 * full and high - low > full / 4:
            return full, 0.0
    if high == low:  # nearly all background, as in a drawing
        values = pixels if keep is None else pixels[keep]
        low, high = float(values.min()), float(values.max())
    margin = (high - low) / 8 or max(1.0, abs(high))
    return high + margin, low - margin


def _to_bytes(pixels: np.ndarray, keep: np.ndarray | None) -> np.ndarray:
    """Contiguous uint8 pixels (H, W, C), flat where masked so that hidden values change nothing."""
    white, black = _white_and_black(pixels, keep)
    if pixels.dtype != np.uint8 or (white, black) != (255, 0):
        scaled = np.subtract(pixels, black, dtype=np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            scaled *= 255 / (white - black)
            pixels = scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)
    return np.ascontiguousarray(pixels if keep is None else np.where(keep[..., None], pixels, np.uint8(128)))


def read_rgb(image: ImageLike, role: str = "the image") -> np.ndarray:
    """Upright (H, W, 3) uint8 pixels."""
    pixels = _to_bytes(*_split_alpha(_channels_last(image, role)))
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2)


def read_grey(image: ImageLike, mask: ImageLike | None = None, role: str = "the image") -> Grey:
    """Upright grey pixels that share no memory with the caller's, and where both the image and `mask` keep them."""
    pixels, keep = _split_alpha(_channels_last(image, role))
    if mask is not None:
        values, opaque = _split_alpha(_channels_last(mask, f"the mask of {role}"))
        if values.shape[:2] != pixels.shape[:2]:
            raise ImageError(
                f"{name_of(mask, 'the mask')} is {values.shape[1]} x {values.shape[0]}, "
                f"but {name_of(image, role)} is {pixels.shape[1]} x {pixels.shape[0]} when upright"
            )
        wanted = values.any(2) if opaque is None else values.any(2) & opaque
    pixels = _to_bytes(pixels, keep)
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.shape[2] == 3 else pixels[..., 0].copy()
    return Grey(grey, keep if mask is None else wanted if keep is None else wanted & keep)
