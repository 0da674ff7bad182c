"""Whatever a user calls an image or a mask, as 8-bit pixels and a boolean mask."""

import os
from functools import reduce
from typing import NamedTuple

import cv2
import numpy as np
import torch
from PIL import Image

from s3match.decoding import ImageError, check_size, from_pillow, naming_damage, read_pixels
from s3match.storage import FilePath

ImageLike = FilePath | np.ndarray | Image.Image | torch.Tensor
FULL_SCALES = (1, 255, 65535)
SAMPLES = 16384  # px that the range of values is judged from
BAND = 2**16  # px that are scaled at a time, so that no float copy of a whole image is made


class Grey(NamedTuple):
    pixels: np.ndarray  # (H, W) uint8
    mask: np.ndarray | None  # (H, W) bool; None keeps everything


def name_of(image: ImageLike, role: str) -> str:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else getattr(image, "filename", "") or role


def _from_array(array: np.ndarray, role: str, prefer_first: bool) -> np.ndarray:
    """`prefer_first` decides a shape such as (3, W, 3), whose channels could be at either end."""
    pixels = array[0] if array.ndim == 4 and len(array) == 1 else array
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and len(pixels) in (1, 3, 4) and (prefer_first or pixels.shape[2] > 4):
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4:
        raise ImageError(f"{role} has shape {array.shape}; expected (H, W), or 1, 3 or 4 channels first or last")
    check_size(pixels.shape[1], pixels.shape[0], role)
    return pixels


def _channels_last(image: ImageLike, role: str, grey: bool = False) -> np.ndarray:
    """Upright pixels (H, W, 1-4) at their own depth, possibly a view of the caller's data."""
    if isinstance(image, str | os.PathLike):
        pixels = np.atleast_3d(read_pixels(image, grey))
    elif isinstance(image, Image.Image):
        check_size(*image.size, name_of(image, role))
        with naming_damage(name_of(image, role)):
            pixels = np.atleast_3d(from_pillow(image))
    elif isinstance(image, torch.Tensor):
        array = (image.detach().float() if image.dtype == torch.bfloat16 else image).numpy(force=True)
        pixels = _from_array(array, role, prefer_first=True)
    elif isinstance(image, np.ndarray):
        array = np.where(image.mask, np.float32("nan"), image) if isinstance(image, np.ma.MaskedArray) else image
        pixels = _from_array(np.asarray(array), role, prefer_first=False)
    else:
        raise ImageError(f"{role} must be a path, an array, a Pillow image or a tensor, not {type(image).__name__}")
    if pixels.dtype.kind not in "buif":
        raise ImageError(f"{name_of(image, role)} must hold real numbers, not {pixels.dtype}")
    return pixels


def _both(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    return first if second is None else second if first is None else first & second


def _split_alpha(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Colour channels, and the pixels that are neither fully transparent nor NaN (None for all)."""
    keep = None
    if pixels.shape[2] in (2, 4):
        pixels, keep = pixels[..., :-1], pixels[..., -1] > 0
    if pixels.dtype.kind == "f" and not (finite := np.isfinite(pixels)).all():
        keep = _both(keep, finite.all(2))
    return pixels, None if keep is None or keep.all() else keep


def _black_and_white(pixels: np.ndarray, keep: np.ndarray | None) -> tuple[float, float]:
    """The values to show as black and white: a usual full scale if the data fill one, or else their own range."""
    step = max(1, round((pixels.shape[0] * pixels.shape[1] / SAMPLES) ** 0.5))
    sample = pixels[::step, ::step] if keep is None else pixels[::step, ::step][keep[::step, ::step]]
    low, high = np.percentile(sample.astype(float), [0.2, 99.8]).tolist() if sample.size else (0, 0)
    if low == high:  # nearly all background, as in a drawing, or nearly all masked
        values = pixels if keep is None else pixels[keep]
        low, high = (float(values.min()), float(values.max())) if values.size else (0, 255)
    for full in FULL_SCALES:
        if low > -0.1 * full and high < 1.1 * full and high - low > full / 4:
            return 0, full
    margin = (high - low) / 8 or max(1.0, abs(high))
    return low - margin, high + margin


def _to_bytes(pixels: np.ndarray, keep: np.ndarray | None) -> np.ndarray:
    """uint8 pixels (H, W, C), with the contrast of those in `keep` stretched if it is low."""
    black, white = _black_and_white(pixels, keep)
    if pixels.dtype == np.uint8 and (black, white) == (0, 255):
        return pixels
    result, rows = np.empty(pixels.shape, np.uint8), max(1, BAND // pixels.shape[1])
    with np.errstate(invalid="ignore", over="ignore"):
        for top in range(0, len(pixels), rows):
            band = np.subtract(pixels[top : top + rows], black, dtype=np.result_type(pixels, np.float32))
            band *= 255 / (white - black)
            result[top : top + rows] = band.clip(0, 255, out=band).round(out=band)
    return result


def _flatten_hidden(pixels: np.ndarray, visible: np.ndarray | None) -> np.ndarray:
    """So that whatever is stored under transparent pixels changes nothing."""
    return pixels if visible is None else np.where(np.atleast_3d(visible), pixels, np.uint8(128))


def _read_mask(mask: ImageLike, role: str, shape: tuple[int, ...], owner: str) -> np.ndarray:
    values, visible = _split_alpha(_channels_last(mask, role))
    if values.shape[:2] != shape:
        raise ImageError(
            f"{name_of(mask, role)} is {values.shape[1]} x {values.shape[0]}, "
            f"but {owner} is {shape[1]} x {shape[0]} when upright"
        )
    wanted = reduce(np.logical_or, np.moveaxis(values != 0, 2, 0))
    return np.ascontiguousarray(_both(wanted, visible))


def read_rgb(image: ImageLike, role: str = "the image") -> np.ndarray:
    """Upright (H, W, 3) uint8 pixels. Those of an 8-bit image keep their values."""
    pixels, visible = _split_alpha(_channels_last(image, role))
    pixels = _flatten_hidden(pixels if pixels.dtype == np.uint8 else _to_bytes(pixels, visible), visible)
    return np.ascontiguousarray(pixels) if pixels.shape[2] == 3 else pixels.repeat(3, 2)


def read_grey(image: ImageLike, mask: ImageLike | None = None, role: str = "the image") -> Grey:
    """Upright grey pixels that share no memory with the caller's, and where both the image and `mask` keep them."""
    pixels, visible = _split_alpha(_channels_last(image, role, grey=True))
    keep = visible
    if mask is not None:
        keep = _both(visible, _read_mask(mask, f"the mask of {role}", pixels.shape[:2], name_of(image, role)))
    pixels = _to_bytes(pixels, keep)
    if pixels.shape[2] == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
    elif isinstance(image, np.ndarray | torch.Tensor):
        pixels = pixels.copy()
    grey = np.require(_flatten_hidden(pixels, visible)[..., 0], requirements=["C", "W"])
    return Grey(grey, None if keep is None else np.ascontiguousarray(keep))
