"""Batches of landmark graphs whose correspondence is known, with nodes inserted, deleted and mixed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from s3match.landmarks.backbone import sample
from s3match.landmarks.graphs import Landmarks, all_candidates, standardise
from s3match.training.graph_augmentation import MIX_RATE, delete_nodes, insert_nodes, mix_labels, mix_nodes
from s3match.training.graph_losses import CONTRASTIVE_WEIGHT
from s3match.training.landmark_views import Views

PAIRS = 12
MAX_OUTLIERS = 14  # a side
MAX_EXTRA_INLIERS = 8
# Shares of the batches:
CLEAN = 0.3  # neither insertion nor deletion
DELETION_ONLY = 0.1
WITH_EXTRA_INLIERS = 0.2
# Shares of the pairs:
LINKED = 0.8
THINNED = 0.2
MIXED = 0.1
MIRRORED = 0.03
FREELY_TURNED = 0.08
FEATURE_NOISE = 0.08  # in view coordinates, at most
SITE_NOISE = 0.03  # in view coordinates; landmarks of two objects never agree exactly


class Link(NamedTuple):
    """Landmarks that correspond between two objects."""

    object_a: int
    object_b: int
    nodes: np.ndarray  # (K, 2)


@dataclass(frozen=True)
class Recipe:
    """The parts of training that §5.5 removes in turn."""

    contrastive_weight: float = CONTRASTIVE_WEIGHT
    mix_rate: float = MIX_RATE
    image_augmentation: bool = True
    insertion_and_deletion: bool = True
    consensus: bool = True


class Batch(NamedTuple):
    a: Landmarks
    b: Landmarks
    labels: Tensor  # (P, C)
    shared: Tensor  # (P, N) slots that hold one unmixed node on both sides
    landmark: Tensor  # (2, P, N) 1 at an object's landmarks, 0 at other places on its image, and -1 where unknown


def _blends(rng: Generator, points: np.ndarray, count: int) -> np.ndarray:
    """Weights (count, N) that each blend a point with two near it, giving places on the same object."""
    apart = np.linalg.norm(points[rng.integers(len(points), size=count), None] - points, axis=-1)
    corners = (apart * rng.uniform(0.3, 1, apart.shape)).argsort(1)[:, :3]
    weights = np.zeros_like(apart)
    np.put_along_axis(weights, corners, rng.dirichlet(np.ones(corners.shape[1]), count), 1)
    return weights


def _outliers(rng: Generator, points: np.ndarray, count: int) -> np.ndarray:
    """Points (count, 2) between the landmarks, around them, and anywhere in the view."""
    between = (rng.dirichlet(np.ones(3), count)[..., None] * points[rng.integers(len(points), size=(count, 3))]).sum(1)
    kinds = [between, rng.uniform(points.min(0), points.max(0), (count, 2)), rng.uniform(-1, 1, (count, 2))]
    return np.stack(kinds)[rng.choice(3, count, p=rng.dirichlet([4, 2, 4])), np.arange(count)]


def _own_link(rng: Generator, objects: list[Views]) -> Link:
    """Two views of one image: the paper's only source of labels."""
    index = int(rng.integers(len(objects)))
    nodes = np.arange(objects[index].points.shape[1])
    if not objects[index].given:
        nodes = rng.permutation(nodes)[: rng.integers(5, 11)]
    return Link(index, index, np.stack([nodes, nodes], 1))


def _distort(rng: Generator, points: Tensor, valid: Tensor) -> Tensor:
    """A layout of `points` (P, N, 2) as if the objects lay or faced differently; their features stay as they are."""
    angle = np.where(rng.random(PAIRS) < FREELY_TURNED, rng.uniform(-1.5, 1.5, PAIRS), rng.normal(0, 0.1, PAIRS))
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]).transpose(2, 0, 1)
    linear = turn + rng.normal(0, 0.08, turn.shape)
    linear[rng.random(PAIRS) < MIRRORED, :, 0] *= -1
    layout = standardise(points, valid.float())
    depth = (1 + layout @ layout.new_tensor(rng.normal(0, 0.08, (PAIRS, 2, 1)))).clamp(min=0.5)
    return standardise(layout @ layout.new_tensor(linear) / depth, valid.float())


class _Placed(NamedTuple):
    patches: Tensor  # (2, P, G * G, dim)
    points: np.ndarray  # (2, P, N, 2)
    inlier: np.ndarray  # (P, N)
    landmark: np.ndarray  # (P, N) inliers that are not blends


def _place(rng: Generator, objects: list[Views], links: list[Link], spare: int, augmented: bool) -> _Placed:
    """Slot n holds the same place on both sides, but for the last `spare` slots, which hold outliers."""
    extra = int(rng.integers(1, MAX_EXTRA_INLIERS + 1)) * (rng.random() < WITH_EXTRA_INLIERS)
    slots = max(len(link.nodes) for link in links) + extra
    points = np.zeros((2, PAIRS, slots + spare, 2))
    inlier, landmark = np.zeros((2, PAIRS, slots + spare), bool)
    patches: list[list[Tensor]] = [[], []]
    for pair, link in enumerate(links):
        sides = objects[link.object_a], objects[link.object_b]
        views = rng.permutation(len(sides[0].patches))[:2] * augmented
        ends = [side.points[view, nodes] for side, view, nodes in zip(sides, views, link.nodes.T, strict=True)]
        blend = np.vstack([np.eye(len(link.nodes)), _blends(rng, ends[0], extra)])
        if rng.random() < THINNED:
            blend = rng.permutation(blend)[: rng.integers(1, len(blend) + 1)]
        inlier[pair, : len(blend)], landmark[pair, : len(blend)] = True, blend.max(1) == 1
        for side, (end, view) in enumerate(zip(ends, views, strict=True)):
            noise = rng.normal(0, SITE_NOISE * rng.random() * (link.object_a == link.object_b), (len(blend), 2))
            points[side, pair, : len(blend)] = blend @ end + noise
            points[side, pair, slots:] = _outliers(rng, end, spare)
            patches[side].append(sides[side].patches[view])
    return _Placed(torch.stack(patches[0] + patches[1]).unflatten(0, (2, PAIRS)), points, inlier, landmark)


def _insert_and_delete(rng: Generator, valid: Tensor, spare: int) -> Tensor:
    """The masks (2, P, N) of both sides, whose last `spare` slots are free for outliers."""
    flat = valid.flatten(0, 1)
    thinned = rng.random((len(flat), 1)) < (0.2 if spare else 0.7)
    flat = delete_nodes(flat, torch.as_tensor(thinned * rng.uniform(0, 0.5, thinned.shape), device=flat.device))
    free = torch.arange(flat.shape[1], device=flat.device) >= flat.shape[1] - spare
    counts = np.where(rng.random(len(flat)) < 0.6, spare, rng.integers(0, spare + 1, len(flat)))
    return insert_nodes(flat, free.expand_as(flat), torch.as_tensor(counts, device=flat.device)).view_as(valid)


def random_batch(rng: Generator, objects: list[Views], links: Sequence[Link], recipe: Recipe) -> Batch:
    chosen = [
        links[int(rng.integers(len(links)))] if links and rng.random() < LINKED else _own_link(rng, objects)
        for _ in range(PAIRS)
    ]
    # One number of slots for the whole batch leaves little padding.
    kind = rng.random() * recipe.insertion_and_deletion
    clean, spare = kind < CLEAN, int(rng.integers(1, MAX_OUTLIERS + 1)) * (kind >= CLEAN + DELETION_ONLY)
    placed = _place(rng, objects, chosen, spare, recipe.image_augmentation)
    device = placed.patches.device
    points = torch.as_tensor(placed.points, dtype=torch.float32, device=device)
    inlier = torch.as_tensor(placed.inlier, device=device)
    valid = inlier & (points.abs().amax(-1) <= 1)
    valid = valid.all(0).expand_as(valid) if clean else _insert_and_delete(rng, valid, spare)
    shared = inlier & valid.all(0)  # Eq. 8

    # Without outliers, appearance alone would solve the training objects, so features are read a little astray.
    astray = rng.normal(0, FEATURE_NOISE * clean * rng.random((PAIRS, 1, 1)) ** 2, points.shape)
    features_a, features_b = map(sample, placed.patches, points + points.new_tensor(astray), strict=True)
    rate = torch.as_tensor(rng.random((PAIRS, 1)) < MIXED, device=device) * recipe.mix_rate
    mixed, partner = mix_nodes(features_a.flatten(2), valid[0], rate)
    a = Landmarks(placed.patches[0], mixed.view_as(features_a), standardise(points[0], valid[0].float()), valid[0])
    b = Landmarks(placed.patches[1], features_b, _distort(rng, points[1], valid[1]), valid[1])

    a_to_b = torch.where(shared, torch.arange(shared.shape[1], device=device), -1)
    labels = mix_labels(all_candidates(a.valid, b.valid), a_to_b, partner, rate)
    given = torch.tensor([objects[link.object_a].given for link in chosen], device=device)[:, None]
    landmark = torch.where(valid & given & (rate == 0), points.new_tensor(placed.landmark), -1)
    return Batch(a, b, labels, shared & (rate == 0), landmark)
