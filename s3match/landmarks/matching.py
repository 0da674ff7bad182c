"""From two images and their landmarks to index pairs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from s3match.devices import resolve_device
from s3match.images import ImageLike, read_rgb
from s3match.landmarks.backbone import Backbone, box_to_view, load_backbone, object_box, render, to_coordinates
from s3match.landmarks.graphs import Landmarks
from s3match.landmarks.head import SHIPPED, Head, cached_head
from s3match.storage import FilePath

MAX_LANDMARKS = 256  # of one image
OVERHANG = 0.05  # of an image's size; people do mark points just outside
INFORMED_SHARE = 0.75  # the rest of a score ignores what the head knows of the kinds it was trained on
MIN_PROBABILITY = 0.3


class View(NamedTuple):
    """One object, encoded."""

    patches: Tensor  # (G * G, dim)
    points: np.ndarray  # (N, 2) in view coordinates


def match_keypoints(
    img_a: ImageLike,
    points_a: ArrayLike,
    img_b: ImageLike,
    points_b: ArrayLike,
    *,
    outliers: bool = True,
    weights: FilePath | None = None,
    device: str | torch.device | None = None,
) -> np.ndarray:
    """Which landmarks of two objects of one kind correspond, as (K, 2) indices, one-to-one and sorted by the first.

    Points are (N, 2) as (x, y) in the upright image's pixels, at most 256 a side. Those without a partner are left
    out, unless `outliers` is false, which matches every point of the shorter list. `weights` is a file from
    `s3match train --model landmarks`. The first call fetches the backbone, which timm then keeps on disk.
    """
    sides = [_read(img_a, points_a, "a"), _read(img_b, points_b, "b")]
    target = resolve_device(device)
    head = cached_head(SHIPPED if weights is None else weights, target)
    if not all(len(points) for _, points in sides):
        return np.empty((0, 2), np.intp)
    backbone = load_backbone(head.settings.backbone, target)
    view_a, view_b = (describe(backbone, image, points) for image, points in sides)
    return match_views(head, [view_a], [view_b], outliers)[0]


def _read(image: ImageLike, points: ArrayLike, side: str) -> tuple[np.ndarray, np.ndarray]:
    name = f"points_{side}"
    try:
        array = np.asarray(points.detach().cpu().double() if isinstance(points, Tensor) else points)
        array = array.astype(float, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an (N, 2) array of real numbers") from error
    if array.shape[1:] != (2,) and array.shape != (0,):
        raise ValueError(f"{name} has shape {array.shape}; expected (N, 2), as (x, y)")
    if len(array) > MAX_LANDMARKS:
        raise ValueError(f"{name} has {len(array):,} points; the limit is {MAX_LANDMARKS}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or an infinite value; leave such landmarks out")
    pixels, array = read_rgb(image, f"img_{side}"), array.reshape(-1, 2)
    height, width = pixels.shape[:2]
    outside = np.flatnonzero((np.abs((array + 0.5) / (width, height) - 0.5) > 0.5 + OVERHANG).any(1))
    if len(outside):
        x, y = array[outside[0]]
        raise ValueError(f"{name}[{outside[0]}] is (x, y) = ({x:g}, {y:g}), outside img_{side} of {width} x {height}")
    return pixels, array


def describe(backbone: Backbone, image: np.ndarray, points: np.ndarray) -> View:
    to_view = box_to_view(object_box(points, image.shape))
    return View(backbone(render(image, to_view, backbone.size)), to_coordinates(to_view, points))


def stack_views(views: Sequence[View]) -> Landmarks:
    patches = torch.stack([view.patches for view in views])
    points = [torch.as_tensor(view.points, dtype=torch.float32, device=patches.device) for view in views]
    valid = pad_sequence([torch.ones_like(some[:, 0], dtype=torch.bool) for some in points], batch_first=True)
    return Landmarks.at(patches, pad_sequence(points, batch_first=True), valid)


@torch.no_grad()
def match_views(
    head: Head,
    views_a: Sequence[View],
    views_b: Sequence[View],
    outliers: bool = True,
    informed_share: float = INFORMED_SHARE,
) -> list[np.ndarray]:
    """The matches (K, 2) of each pair of views. Both directions are averaged, so their order does not matter."""
    a, b = stack_views(views_a), stack_views(views_b)
    plans = a.layout.new_zeros(*a.valid.shape, b.valid.shape[1])
    for informed, share in (True, informed_share), (False, 1 - informed_share):
        if share:
            flag = torch.full_like(a.valid[:, 0], informed)
            forwards, backwards = head(a, b, flag).plans[-1], head(b, a, flag).plans[-1]
            plans += share / 2 * (forwards.view_as(plans) + backwards.view_as(plans.mT).mT)
    return [
        _round(plan[: len(view_a.points), : len(view_b.points)], outliers)
        for plan, view_a, view_b in zip(plans.cpu().numpy(), views_a, views_b, strict=True)
    ]


def _round(plan: np.ndarray, outliers: bool) -> np.ndarray:
    gain = np.maximum(plan - MIN_PROBABILITY, 0) if outliers else np.log(plan + 1e-9)
    matches = np.stack(linear_sum_assignment(gain, maximize=True), 1)
    return matches[gain[tuple(matches.T)] > 0] if outliers else matches
