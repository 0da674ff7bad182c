"""From a believed pass to final matches: growth, refinement on the finest pixels that both have, and verification."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from s3match.batches import in_groups, join, stack, whole_slots
from s3match.coordinates import scaling, transform
from s3match.devices import upload
from s3match.features import Features
from s3match.graph.association import gather
from s3match.graph.construction import Nodes
from s3match.graph.copies import without_wrong_copies
from s3match.graph.growth import grow
from s3match.graph.seeds import Seeds, confirm
from s3match.matches import Found
from s3match.outcomes import Attempt
from s3match.refinement import Aligned, align_patches
from s3match.scoring import refined_scores, unrefined_scores
from s3match.settings import Settings
from s3match.verification import verify
from s3match.warping import resize

MIN_CORRELATION = 0.65
LONGEST_MOVE = 4.0  # px of the image that refinement sees
ONE_STEP = 1.5  # the ratio of the finest pixels to the network's, under which refinement starts on them
LARGE_PAIRS = 8  # that are refined together, as their finest pixels take up to 80 MB a pair


def _compact(seeds: Seeds) -> Seeds:
    """Without most empty slots, so that later work scales with the matches."""
    count = whole_slots(int((seeds.confidence > 0).sum(1).max()))
    kept = seeds.confidence.topk(min(count, seeds.confidence.shape[1])).indices
    return Seeds(*(gather(values, kept) for values in seeds))


def _grown(a: Nodes, b: Nodes, seeds: Seeds, side_b: int, rounds: int) -> Seeds:
    seeds = without_wrong_copies(a, b, _compact(seeds), side_b)
    for _ in range(rounds):
        seeds = _compact(confirm(a.points, b.points, *_compact(grow(a, b, seeds, side_b))))
    return seeds


class Plan(NamedTuple):
    """How a pair is refined."""

    to_a: np.ndarray  # (2, 2) from the original to the pass's view
    from_b: np.ndarray
    zoom: float  # original px of b for each of a
    steps: tuple[float, ...]  # samples for each original px of a: never, once, or coarsely and then finely


Planned = tuple[Attempt, Plan]


def _resolutions(features: Features) -> tuple[float, float]:
    """Samples for each original px, of the network's view and of the finest copy."""
    coarse = min(1.0, features.view.to_view[0, 0])
    return coarse, coarse if features.detail is None else 1 / features.reduction


def _plan(attempt: Attempt) -> Plan:
    a, b, best = attempt
    to_a, from_b = best.view_a.to_view[:2, :2], np.linalg.inv(best.view_b.to_view[:2, :2])
    if best.solver == "nearest":
        return Plan(to_a, from_b, 1.0, ())
    zoom = float(np.clip(abs(np.linalg.det(from_b @ best.typical @ to_a)) ** 0.5, 1e-3, 1e3))
    coarse, fine = np.minimum(_resolutions(a), np.multiply(_resolutions(b), zoom)).tolist()
    return Plan(to_a, from_b, zoom, (fine,) if fine < ONE_STEP * coarse else (coarse, fine))


def _image_at(features: Features, resolution: float, device: torch.device) -> tuple[Tensor, np.ndarray]:
    """Pixels at about this many samples for each original px, and the map to them from the original."""
    image, to_image = features.grey, features.view.to_view
    if features.detail is not None and resolution > 1.2 * to_image[0, 0]:
        image, to_image = torch.from_numpy(features.detail), scaling(1 / features.reduction, 1 / features.reduction)
    image, factor = upload(image, device).float(), resolution / to_image[0, 0]
    if factor > 0.8:
        return image, to_image
    image, shrunk = resize(image, factor, factor)
    return image, shrunk @ to_image


def _align(planned: Sequence[Planned], step: int, points_a: Tensor, points_b: Tensor, linear: Tensor) -> Aligned:
    """One step of refinement, in the originals' px. A patch that fails stays put, and has a correlation of zero."""
    seen = []
    for (a, b, _), plan in planned:
        resolution = plan.steps[step]
        seen.append((*_image_at(a, resolution, linear.device), *_image_at(b, resolution / plan.zoom, linear.device)))
    images_a, maps_a, images_b, maps_b = zip(*seen, strict=True)
    to_a, to_b = np.stack(maps_a), np.stack(maps_b)
    gains = to_b.diagonal(0, 1, 2)[:, None, :2, None] / to_a.diagonal(0, 1, 2)[:, None, None, :2]
    start, linear = transform(to_b, points_b), linear * upload(gains, linear.device, linear.dtype)
    moved, correlation, looseness = align_patches(images_a, transform(to_a, points_a), images_b, start, linear)
    good = (correlation > MIN_CORRELATION) & ((moved - start).norm(dim=-1) < LONGEST_MOVE)
    moved = torch.where(good[..., None], transform(np.linalg.inv(to_b), moved), points_b)
    return Aligned(moved, correlation.where(good, 0), looseness)


def _original_points(images: Sequence[Features], index: Tensor) -> Tensor:
    points = stack([upload(features.view.points, index.device) for features in images])
    return transform(np.linalg.inv([features.view.to_view for features in images]), gather(points, index))


def _finish(planned: list[Planned], settings: Settings) -> list[tuple[Found, float]]:
    attempts, plans = zip(*planned, strict=True)
    images_a, images_b, passes = zip(*attempts, strict=True)
    a, b = (
        join([nodes._replace(descriptors=nodes.descriptors[:, :0]) for nodes in side])
        for side in zip(*((found.a, found.b) for found in passes), strict=True)
    )
    geometric, side_b = passes[0].solver != "nearest", max(found.view_b.side for found in passes)
    seeds = join([found.seeds for found in passes])
    seeds = _grown(a, b, seeds, side_b, settings.growth_rounds) if geometric else _compact(seeds)
    kept, scores = seeds.confidence > 0, unrefined_scores(seeds.confidence) if geometric else seeds.confidence
    points_a = _original_points(images_a, seeds.index_a * kept)
    points_b = _original_points(images_b, seeds.index_b * kept)
    if settings.refine and geometric:
        to_a, from_b, zoom, steps = (
            upload(np.array(values)[:, None], points_a.device, points_a.dtype) for values in zip(*plans, strict=True)
        )
        linear = from_b @ seeds.linear @ to_a
        points_b, correlation, looseness = _align(planned, 0, points_a, points_b, linear)
        if len(plans[0].steps) > 1:
            points_b = _align(planned, 1, points_a, points_b, linear).points_b
        positions = torch.cat([points_a, points_b / zoom[..., None]], -1) * steps[..., :1]
        unzoomed = seeds._replace(linear=linear / zoom[..., None, None])
        kept, support, distance = verify(a, b, unzoomed, positions, kept & (correlation > 0))
        scores = refined_scores(seeds.confidence, looseness, support, distance)
    likely = kept & (scores >= settings.min_score) if geometric else kept
    parts = torch.stack(seeds[:2], -1), points_a, points_b, scores, (seeds.confidence * kept).sum(1), likely
    *fields, evidence, masks = (values.numpy(force=True) for values in parts)
    return [
        (Found._make([*(values[row, mask] for values in fields), found.solver]), float(evidence[row]))
        for row, (found, mask) in enumerate(zip(passes, masks, strict=True))
    ]


def finish(attempts: Sequence[Attempt], settings: Settings) -> list[tuple[Found, float]]:
    """Each pair's matches, and their evidence: the sum of the solver's probabilities.

    Nearest neighbours have no local maps, so they are neither grown nor refined, and their scores are no probabilities.
    """
    planned = [(attempt, _plan(attempt)) for attempt in attempts]
    steps = [len(plan.steps) for _, plan in planned]
    keys = [(count, index // LARGE_PAIRS if count > 1 else 0) for index, count in enumerate(steps)]
    return in_groups(partial(_finish, settings=settings), planned, keys)
