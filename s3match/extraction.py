"""From a grey image to its features, and to new descriptions of the same keypoints in a warped view."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from s3match.coordinates import fit_canvas, scaling, transform
from s3match.features import Features, View
from s3match.images import Grey
from s3match.network.keypoints import RADIUS, SUPPRESSED, detect, window_offsets
from s3match.network.model import Network
from s3match.network.pyramid import STRIDES
from s3match.settings import Settings
from s3match.warping import resize, warp

DETAIL_SIZE = 3200  # px, the most that refinement sees
SMALL, MOST_ENLARGEMENT = 0.83, 3.0  # images under this share of max_size are enlarged towards it
MOST_WASTE = 8.0  # px of canvas for each px of a warped view; a turned strip is shrunk to keep within it
MIN_SEPARATION = 2  # px between keypoints of different scales
CROWDED = 4  # px, the side of a cell that holds one usable keypoint in a warped view
MIN_CONTRAST = 2  # grey levels around a keypoint


class Encoded(NamedTuple):
    levels: list[Tensor]
    to_scale: np.ndarray  # (3, 3) from the view
    size: torch.Size  # before padding


def _working_copies(pixels: np.ndarray, max_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, int]:
    """The image that the network sees and the map to it; a finer copy if there is one, and its reduction."""
    height, width = pixels.shape
    length = min(max(height, width), math.sqrt(2 * height * width))  # a panorama gets the area of a 2:1 photo
    scale = min(max_size / length, max(1.0, min(MOST_ENLARGEMENT, SMALL * max_size / length)))
    reduction = min(math.ceil(length / max(DETAIL_SIZE, max_size * 2)), height, width)
    if reduction > 1:
        height, width = height // reduction, width // reduction
        whole = pixels[: height * reduction, : width * reduction]
        pixels = cv2.resize(whole, (width, height), interpolation=cv2.INTER_AREA)
    size = max(1, round(width * scale * reduction)), max(1, round(height * scale * reduction))
    grey = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    to_view = scaling(size[0] / width / reduction, size[1] / height / reduction)
    return grey, to_view, pixels if scale * reduction < 0.8 else None, reduction


def _encode(network: Network, image: Tensor, scale: float) -> Encoded:
    """`image` is (H, W) in 0-1."""
    scaled, to_scale = resize(image, scale, scale)
    height, width = scaled.shape
    padded = F.pad(scaled[None, None], (0, -width % STRIDES[-1], 0, -height % STRIDES[-1]), "replicate")
    return Encoded(network.unet.encode(padded), to_scale, scaled.shape)


def _describe(
    network: Network,
    pyramids: Sequence[Encoded],
    points: Tensor,
    logits: Tensor,
    to_view: np.ndarray,
    side: int,
) -> View:
    described, coarse = [], []
    for levels, to_scale, _ in pyramids:
        features = network.unet.features(levels)
        described.append(network.describe(features, transform(to_scale, points)[None])[0].bfloat16())
        coarse.append((features[-1][0], to_scale))
    smallest, to_coarse = min(coarse, key=lambda level: level[0].numel())
    return View(points, logits, torch.stack(described, 1), smallest.bfloat16(), to_coarse, to_view, side)


def _find_keypoints(
    network: Network,
    pyramids: Sequence[Encoded],
    grey: Tensor,
    allowed: Tensor | None,
    count: int,
) -> tuple[Tensor, Tensor]:
    """The best points (N, 2) and their logits (N,) over all scales. Where two scales agree, the finer one is kept."""
    height, width = grey.shape
    taken = torch.zeros(height * width, dtype=torch.bool, device=grey.device)
    around, beside = (window_offsets(radius, grey.device) for radius in (MIN_SEPARATION, 1))
    found = []
    for levels, to_scale, size in sorted(pyramids, key=lambda pyramid: -pyramid.size.numel()):
        if min(size) <= 2 * RADIUS:
            continue
        mask = None if allowed is None else F.interpolate(allowed[None, None], size, mode="nearest-exact")[0].bool()
        points, logits = (x[0] for x in detect(network.unet.decode(levels)[:, : size[0], : size[1]], count, mask))
        points = transform(np.linalg.inv(to_scale), points)
        centre = points[:, 1].round().long() * width + points[:, 0].round().long()
        patch = grey.flatten()[(centre[:, None] + 3 * (beside[:, 1] * width + beside[:, 0])).clamp(0, len(taken) - 1)]
        new = ~taken[centre] & (logits > SUPPRESSED) & (patch.amax(1) - patch.amin(1) >= MIN_CONTRAST)
        found.append((points[new], logits[new]))
        taken[(centre[new, None] + around[:, 1] * width + around[:, 0]).clamp(0, len(taken) - 1)] = True
    if not found:
        return grey.new_zeros(0, 2).float(), grey.new_zeros(0).float()
    points, logits = (torch.cat(parts) for parts in zip(*found, strict=True))
    logits, best = logits.topk(min(count, len(logits)))
    return points[best], logits


def is_kept(mask: np.ndarray | None, size: tuple[int, int], points: np.ndarray) -> np.ndarray:
    """Whether each point (N, 2) lies on a pixel of an image of `size` that `mask` keeps."""
    pixels = np.nan_to_num(points, nan=-1).round().clip(-1, size).astype(int)
    kept = ((pixels >= 0) & (pixels < size)).all(1)
    if mask is not None:
        kept[kept] = mask[pixels[kept, 1], pixels[kept, 0]]
    return kept


def extract(network: Network, fingerprint: str, image: Grey, settings: Settings) -> Features:
    device, size = network.like.device, (image.pixels.shape[1], image.pixels.shape[0])
    pixels, to_view, detail, reduction = _working_copies(image.pixels, settings.max_size)
    grey, allowed = torch.from_numpy(pixels).to(device), None
    if image.mask is not None:
        shrunk = cv2.resize(image.mask.view(np.uint8), pixels.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        allowed = torch.from_numpy(shrunk).to(device)
    unit = grey.float().div_(255)
    pyramids = [_encode(network, unit, scale) for scale in settings.scales]
    points, logits = _find_keypoints(network, pyramids, grey, allowed, settings.max_keypoints)
    if image.mask is not None:
        original = transform(np.linalg.inv(to_view), points).numpy(force=True)
        kept = torch.from_numpy(is_kept(image.mask, size, original)).to(device)
        points, logits = points[kept], logits[kept]
    view = _describe(network, pyramids, points, logits, to_view, max(grey.shape))
    return Features(view, grey, detail, reduction, image.mask, size, fingerprint)


def _is_crowded(points: Tensor, size: torch.Size) -> Tensor:
    """Whether each of `points` (N, 2) shares its cell with an earlier one."""
    rows, columns = (side // CROWDED + 1 for side in size)
    x, y = (points / CROWDED).long().unbind(1)
    cell, order = (y * columns + x).clamp(0, rows * columns - 1), torch.arange(len(points), device=points.device)
    return order.new_full((rows * columns,), len(points)).scatter_reduce(0, cell, order, "amin")[cell] != order


def redescribe(
    network: Network, features: Features, linear: np.ndarray, scales: Sequence[float], count: int | None = None
) -> View:
    """The keypoints of `features`, or the best `count`, described again after warping its view by `linear` (2, 2).

    Of keypoints that the warp brings together only the best is usable, as the network cannot tell them apart.
    """
    device, view = network.like.device, features.view
    height, width = features.grey.shape
    waste = math.prod(fit_canvas(linear, width, height)[1]) / (abs(np.linalg.det(linear)) * width * height)
    image, affine = warp(features.grey.to(device).float().div_(255), linear * min(1.0, MOST_WASTE / waste) ** 0.5)
    points = transform(affine, view.points.to(device))
    logits = view.logits.to(device).masked_fill(_is_crowded(points, image.shape), SUPPRESSED)
    if count is not None:
        logits, best = logits.topk(min(count, len(logits)))
        points = points[best]
    pyramids = [_encode(network, image, scale) for scale in scales]
    return _describe(network, pyramids, points, logits, affine @ view.to_view, max(image.shape))
