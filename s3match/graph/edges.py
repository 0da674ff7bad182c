"""The geometry of edges between matches: the dominant turn and zoom, affinities, and local affine maps."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from s3match.graph.association import AssociationGraph

ANGLE_BINS, ZOOM_BINS, ZOOM_RANGE = 24, 17, 2.0  # the range is of the logarithm, either way
LOOSE = (3.0, 0.3)  # σ of an edge's disagreement with one map for the whole pair, as px + share of its length
TIGHT = (2.0, 0.07)  # and with a local affine map
PRIOR_WEIGHT = 30.0  # px², pulls a local map with little support towards its start


class Edges(NamedTuple):
    vectors: Tensor  # (4, P, C, K) x_a, y_a, x_b and y_b from a match to its neighbours; each plane is contiguous
    length: Tensor  # (P, C, K) the root mean square of the two
    usable: Tensor  # (P, C, K) both ends are valid, and share no node


class LocalAffine(NamedTuple):
    linear: Tensor  # (P, C, 2, 2) maps edges in a to edges in b
    shift: Tensor  # (P, C, 2) from the match's point in b to where its neighbours put it
    agreement: Tensor  # (P, C, K) in 0-1


def squared_norm(x: Tensor) -> Tensor:
    # Sums over a short last axis are many times slower than this product.
    return (x * x) @ x.new_ones(x.shape[-1])


def find_edges(graph: AssociationGraph, positions: Tensor) -> Edges:
    flat = graph.neighbours.flatten(1)

    def at_neighbours(values: Tensor) -> Tensor:
        return values.gather(-1, flat.expand(*values.shape[:-1], -1)).unflatten(-1, graph.neighbours.shape[1:])

    planes = positions.movedim(-1, 0).contiguous()
    vectors = at_neighbours(planes) - planes[..., None]
    usable = at_neighbours(graph.valid) & graph.valid[..., None]
    for node in graph.index_a, graph.index_b:
        usable = usable & (at_neighbours(node) != node[..., None])
    return Edges(vectors, ((vectors * vectors).sum(0) / 2).sqrt(), usable)


def turn_and_zoom(edges: Edges) -> tuple[Tensor, Tensor]:
    """The angle and the log-ratio of lengths (P, C, K) from each edge in a to its edge in b."""
    x_a, y_a, x_b, y_b = edges.vectors
    zoom = ((x_b * x_b + y_b * y_b + 1) / (x_a * x_a + y_a * y_a + 1)).log() / 2
    return torch.atan2(x_a * y_b - y_a * x_b, x_a * x_b + y_a * y_b), zoom


def dominant_similarity(edges: Edges, weights: Tensor) -> Tensor:
    """The turn and zoom that most edges vote for, as a matrix (P, 1, 2, 2)."""
    angle, zoom = turn_and_zoom(edges)
    column = (angle * (ANGLE_BINS / math.tau)).round().long() % ANGLE_BINS
    row = ((zoom / ZOOM_RANGE + 1) * (ZOOM_BINS // 2)).round().long().clamp(0, ZOOM_BINS - 1)
    votes = weights.new_zeros(len(weights), ZOOM_BINS * ANGLE_BINS)
    votes = votes.scatter_add(1, (row * ANGLE_BINS + column).flatten(1), (weights * edges.usable).flatten(1))
    votes = votes.view(-1, ZOOM_BINS, ANGLE_BINS)
    votes = 2 * votes + votes.roll(1, 2) + votes.roll(-1, 2)
    votes = 2 * votes + F.pad(votes[:, 1:], (0, 0, 0, 1)) + F.pad(votes[:, :-1], (0, 0, 1, 0))
    peak = votes.flatten(1).argmax(1)
    turn = (peak % ANGLE_BINS).to(votes.dtype) * (math.tau / ANGLE_BINS)
    size = (((peak // ANGLE_BINS).to(votes.dtype) / (ZOOM_BINS // 2) - 1) * ZOOM_RANGE).exp()
    cosine, sine = size * turn.cos(), size * turn.sin()
    return torch.stack([cosine, -sine, sine, cosine], -1).view(-1, 1, 2, 2)


def disagreement(edges: Edges, linear: Tensor, shift: Tensor | None = None) -> Tensor:
    """The squared distance (P, C, K) between each edge in b and its edge in a under `linear` (P, C or 1, 2, 2)."""
    x_a, y_a, x_b, y_b = edges.vectors
    xx, xy, yx, yy = linear.flatten(2)[..., None].unbind(2)
    x, y = (xx * x_a).addcmul_(xy, y_a).sub_(x_b), (yx * x_a).addcmul_(yy, y_a).sub_(y_b)
    if shift is not None:
        x, y = x + shift[..., :1], y + shift[..., 1:]
    return x * x + y * y


def affinity(edges: Edges, squared_error: Tensor, sigma: tuple[float, float]) -> Tensor:
    exponent = -0.5 * squared_error / (sigma[0] + sigma[1] * edges.length).square()
    return exponent.clamp_min(-30).exp() * edges.usable  # the clamp avoids slow denormal numbers


def inverse(matrix: Tensor) -> Tensor:
    """Of matrices (..., 2, 2). Unlike torch.linalg, it never waits for the device or raises on a singular one."""
    a, b, c, d = matrix.flatten(-2).unbind(-1)
    return (torch.stack([d, -b, -c, a], -1) / (a * d - b * c)[..., None]).unflatten(-1, (2, 2))


def median_map(linear: Tensor, chosen: Tensor) -> Tensor:
    """The entrywise median (P, 2, 2) of the `chosen` (P, M) among maps (P, M, 2, 2); NaN if there are none."""
    return linear.where(chosen[..., None, None], torch.nan).nanmedian(1).values


def fit_local_affine(edges: Edges, weights: Tensor, start: Tensor, rounds: int) -> LocalAffine:
    """Each match's affine map, fitted robustly to its neighbours alone, from `start` (P, C or 1, 2, 2)."""
    vectors = edges.vectors
    ones, prior = (
        vectors.new_ones(vectors.shape[-1]),
        PRIOR_WEIGHT * torch.eye(2, dtype=vectors.dtype, device=vectors.device),
    )
    agreement = affinity(edges, disagreement(edges, start), LOOSE)
    for _ in range(rounds):
        weight = weights * agreement
        weighted = weight * vectors
        total = weighted @ ones
        mean = total / (weight @ ones + 1e-3)
        spread = ((vectors[:, None] * weighted[:2]) @ ones - mean[:, None] * total[:2]).permute(2, 3, 0, 1)
        linear = (spread[..., 2:, :] + PRIOR_WEIGHT * start) @ inverse(spread[..., :2, :] + prior)
        shift = mean[2:].movedim(0, -1) - linear[..., 0] * mean[0, ..., None] - linear[..., 1] * mean[1, ..., None]
        agreement = affinity(edges, disagreement(edges, linear, shift), TIGHT)
    return LocalAffine(linear, shift, agreement)
