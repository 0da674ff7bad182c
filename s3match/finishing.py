"""From a believed pass to final matches: growth, refinement on the finest pixels that both have, and verification."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from s3match.alignment import typical_map
from s3match.coordinates import scaling, transform
from s3match.features import Features
from s3match.graph.growth import grow
from s3match.graph.seeds import Seeds, confirm
from s3match.matches import Found
from s3match.pairing import Pass, whole_slots
from s3match.refinement import align_patches
from s3match.settings import Settings
from s3match.verification import verify
from s3match.warping import resize

MIN_CORRELATION = 0.65
LONGEST_MOVE = 4.0  # px of the image that refinement sees
ONE_STEP = 1.5  # the ratio of the finest pixels to the network's, under which refinement starts on them
# The slope and offset of a score's logit. A fit to held-out scenes gives an offset of 2.35, but its epipolar test
# passes some wrong matches.
CALIBRATION = (0.75, 2.0)


class Placed(NamedTuple):
    """M matches in the originals' px."""

    points_a: Tensor
    points_b: Tensor
    linear: Tensor  # (M, 2, 2)


def _compact(seeds: Seeds) -> Seeds:
    """Without most empty slots, so that later work scales with the matches."""
    count = whole_slots(int((seeds.confidence > 0).sum()))
    kept = seeds.confidence[0].topk(min(count, seeds.confidence.shape[1])).indices
    return Seeds(*(values[:, kept] for values in seeds))


def _grown(found: Pass, rounds: int) -> Seeds:
    seeds = found.seeds
    for _ in range(rounds):
        seeds = _compact(grow(found.a, found.b, _compact(seeds), found.view_b.side))
        seeds = confirm(found.a.points, found.b.points, *seeds)
    return seeds


def _resolutions(features: Features) -> tuple[float, float]:
    """Samples for each original px, of the network's view and of the finest copy."""
    coarse = min(1.0, features.view.to_view[0, 0])
    return coarse, coarse if features.detail is None else 1 / features.reduction


def _common_resolutions(a: Features, b: Features, zoom: float) -> tuple[float, float]:
    """Samples for each original px of a, in the first step of refinement and in the last."""
    coarse, fine = np.minimum(_resolutions(a), np.multiply(_resolutions(b), zoom)).tolist()
    return fine if fine < ONE_STEP * coarse else coarse, fine


def _image_at(features: Features, resolution: float, device: torch.device) -> tuple[Tensor, np.ndarray]:
    """Pixels at about this many samples for each original px, and the map to them from the original."""
    image, to_image = features.grey, features.view.to_view
    if features.detail is not None and resolution > 1.2 * to_image[0, 0]:
        image, to_image = torch.from_numpy(features.detail), scaling(1 / features.reduction, 1 / features.reduction)
    image, factor = image.to(device).float(), resolution / to_image[0, 0]
    if factor > 0.8:
        return image, to_image
    image, shrunk = resize(image, factor, factor)
    return image, shrunk @ to_image


def _align(a: Features, b: Features, found: Placed, zoom: float, resolution: float) -> tuple[Tensor, Tensor]:
    """Refined points in b, and whether their patches agree, with a seen at `resolution`."""
    image_a, to_a = _image_at(a, resolution, found.linear.device)
    image_b, to_b = _image_at(b, resolution / zoom, found.linear.device)
    linear = found.linear * found.linear.new_tensor(np.outer(to_b.diagonal()[:2], 1 / to_a.diagonal()[:2]))
    start = transform(to_b, found.points_b)
    moved, correlation = align_patches(image_a, transform(to_a, found.points_a), image_b, start, linear)
    good = (correlation > MIN_CORRELATION) & ((moved - start).norm(dim=1) < LONGEST_MOVE)
    return torch.where(good[:, None], transform(np.linalg.inv(to_b), moved), found.points_b), good


def _refine(a: Features, b: Features, found: Placed, zoom: float) -> tuple[Tensor, Tensor]:
    """Refined points in b, and whether their patches agree. `zoom` is px of b for each px of a."""
    coarse, fine = _common_resolutions(a, b, zoom)
    points_b, good = _align(a, b, found, zoom, coarse)
    if fine > coarse:
        points_b, _ = _align(a, b, found._replace(points_b=points_b), zoom, fine)
    return points_b, good


def calibrated(found: Found) -> Found:
    """With scores that count having passed refinement, which the solver's probabilities do not."""
    odds = (found.scores / (1 - found.scores).clip(1e-4)) ** CALIBRATION[0] * math.exp(CALIBRATION[1])
    return found._replace(scores=odds / (1 + odds))


def finish(a: Features, b: Features, found: Pass, settings: Settings) -> Found:
    """Nearest neighbours have no local maps, so they are neither grown nor refined."""
    geometric = found.solver != "nearest"
    seeds = _grown(found, settings.growth_rounds if geometric else 0)
    index_a, index_b, scores, linear = (values[0, seeds.confidence[0] > 0] for values in seeds)
    points_a, points_b = (
        transform(np.linalg.inv(features.view.to_view), features.view.points.to(index.device)[index])
        for features, index in ((a, index_a), (b, index_b))
    )
    kept = scores > 0
    if settings.refine and geometric and len(scores):
        to_a, from_b = found.view_a.to_view[:2, :2], np.linalg.inv(found.view_b.to_view[:2, :2])
        placed = Placed(points_a, points_b, linear.new_tensor(from_b) @ linear @ linear.new_tensor(to_a))
        zoom = float(np.clip(abs(np.linalg.det(from_b @ typical_map(found) @ to_a)) ** 0.5, 1e-3, 1e3))
        points_b, kept = _refine(a, b, placed, zoom)
        positions = torch.cat([points_a, points_b / zoom], 1) * _common_resolutions(a, b, zoom)[0]
        kept &= verify(found, Seeds(index_a, index_b, scores * kept, placed.linear / zoom), positions)
    parts = torch.stack([index_a, index_b], 1), points_a, points_b, scores
    return Found._make([*(values[kept].numpy(force=True) for values in parts), found.solver])
