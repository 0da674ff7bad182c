"""From grey images to their features, and to new descriptions of the same keypoints in a warped view."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from s3match.batches import stack
from s3match.coordinates import fit_canvas, scaling, transform
from s3match.devices import upload
from s3match.features import Features, View
from s3match.graph.association import gather
from s3match.images import Grey
from s3match.network.keypoints import RADIUS, SUPPRESSED, detect, window_offsets, windows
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


class Prepared(NamedTuple):
    """An image at the network's size, with what its `Features` keep of the original."""

    grey: np.ndarray
    to_view: np.ndarray
    detail: np.ndarray | None
    reduction: int
    mask: np.ndarray | None
    size: tuple[int, int]


def prepare(image: Grey, max_size: int) -> Prepared:
    pixels = image.pixels
    height, width = pixels.shape
    original = width, height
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
    return Prepared(grey, to_view, pixels if scale * reduction < 0.8 else None, reduction, image.mask, original)


def _encode(network: Network, images: Tensor, scale: float) -> Encoded:
    """`images` are (B, H, W) in 0-1."""
    scaled, to_scale = resize(images, scale, scale)
    height, width = size = scaled.shape[1:]
    padded = F.pad(scaled[:, None], (0, -width % STRIDES[-1], 0, -height % STRIDES[-1]), "replicate")
    return Encoded(network.unet.encode(padded), to_scale, size)


def _describe(network: Network, pyramids: Sequence[Encoded], points: Tensor) -> tuple[Tensor, Tensor, np.ndarray]:
    """The descriptors (B, N, S, D) of `points` (B, N, 2), the coarse maps (B, C, h, w), and the map to their scale."""
    described, coarse = [], []
    for levels, to_scale, _ in pyramids:
        features = network.unet.features(levels)
        described.append(network.describe(features, transform(to_scale, points)).bfloat16())
        coarse.append((features[-1], to_scale))
    smallest, to_coarse = min(coarse, key=lambda level: level[0].numel())
    return torch.stack(described, 2), smallest.bfloat16(), to_coarse


def _find_keypoints(
    network: Network, pyramids: Sequence[Encoded], grey: Tensor, allowed: Tensor | None, count: int
) -> list[tuple[Tensor, Tensor]]:
    """Each image's best points (N, 2) and their logits (N,) over all scales. Where two agree, the finer is kept."""
    batch, height, width = grey.shape
    taken = torch.zeros(batch, height * width, dtype=torch.uint8, device=grey.device)
    around, beside = (window_offsets(radius, grey.device) for radius in (MIN_SEPARATION, 1))
    found = [(grey.new_zeros(batch, 0, 2).float(), grey.new_zeros(batch, 0).float())]
    for levels, to_scale, size in sorted(pyramids, key=lambda pyramid: -pyramid.size.numel()):
        if min(size) <= 2 * RADIUS:
            continue
        mask = None if allowed is None else F.interpolate(allowed[:, None], size, mode="nearest-exact")[:, 0].bool()
        points, logits = detect(network.unet.decode(levels)[:, : size[0], : size[1]], count, mask)
        points = transform(np.linalg.inv(to_scale), points)
        pixels = points.round().long()
        centre, patch = pixels[..., 1] * width + pixels[..., 0], windows(grey, pixels, 3 * beside)
        new = (taken.gather(1, centre) == 0) & (logits > SUPPRESSED) & (patch.amax(2) - patch.amin(2) >= MIN_CONTRAST)
        found.append((points, logits.where(new, SUPPRESSED)))
        # The first pixel is never a keypoint, so it takes the marks of the rejected.
        marks = (centre[..., None] + around[:, 1] * width + around[:, 0]) * new[..., None]
        taken.scatter_(1, marks.flatten(1).clamp(0, height * width - 1), 1)
    points, logits = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
    rejected, order = (logits <= SUPPRESSED).sort(stable=True)
    results = []
    # Ranked without the rejected, ties fall the same way in any batch. Exported databases rely on the order.
    for own, values, total in zip(
        gather(points, order), gather(logits, order), (~rejected).sum(1).tolist(), strict=True
    ):
        best = values[:total].topk(min(count, total))
        results.append((own[best.indices], best.values))
    return results


def is_kept(mask: np.ndarray | None, size: tuple[int, int], points: np.ndarray) -> np.ndarray:
    """Whether each point (N, 2) lies on a pixel of an image of `size` that `mask` keeps."""
    pixels = np.nan_to_num(points, nan=-1).round().clip(-1, size).astype(int)
    kept = ((pixels >= 0) & (pixels < size)).all(1)
    if mask is not None:
        kept[kept] = mask[pixels[kept, 1], pixels[kept, 0]]
    return kept


def _allowed(image: Prepared) -> np.ndarray:
    if image.mask is None:
        return np.ones_like(image.grey)
    return cv2.resize(image.mask.view(np.uint8), image.grey.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def _within_mask(features: Features) -> Features:
    """Without the keypoints that only the mask's shrunken copy kept."""
    if features.mask is None:
        return features
    view = features.view
    kept = upload(np.flatnonzero(is_kept(features.mask, features.size, features.keypoints)), view.points.device)
    view = view._replace(points=view.points[kept], logits=view.logits[kept], descriptors=view.descriptors[kept])
    return replace(features, view=view)


def extract(network: Network, fingerprint: str, images: Sequence[Prepared], settings: Settings) -> list[Features]:
    """The images are of one size."""
    device, masked = network.like.device, any(image.mask is not None for image in images)
    grey = upload(np.stack([image.grey for image in images]), device)
    allowed = upload(np.stack([_allowed(image) for image in images]), device) if masked else None
    unit = grey.float().div_(255)
    pyramids = [_encode(network, unit, scale) for scale in settings.scales]
    found = _find_keypoints(network, pyramids, grey, allowed, settings.max_keypoints)
    descriptors, coarse, to_coarse = _describe(network, pyramids, stack([points for points, _ in found]))
    results = []
    for row, ((points, logits), image) in enumerate(zip(found, images, strict=True)):
        # Copies, or one image's features would keep the whole batch in memory.
        own = descriptors[row, : len(points)].clone(), coarse[row].clone()
        view = View(points, logits, *own, to_coarse, image.to_view, max(image.grey.shape))
        features = Features(view, grey[row].clone(), image.detail, image.reduction, image.mask, image.size, fingerprint)
        results.append(_within_mask(features))
    return results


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
    image, affine = warp(upload(features.grey, device).float().div_(255), linear * min(1.0, MOST_WASTE / waste) ** 0.5)
    points = transform(affine, upload(view.points, device))
    logits = upload(view.logits, device).masked_fill(_is_crowded(points, image.shape), SUPPRESSED)
    if count is not None:
        logits, best = logits.topk(min(count, len(logits)))
        points = points[best]
    pyramids = [_encode(network, image[None], scale) for scale in scales]
    descriptors, coarse, to_coarse = _describe(network, pyramids, points[None])
    return View(points, logits, descriptors[0], coarse[0], to_coarse, affine @ view.to_view, max(image.shape))
