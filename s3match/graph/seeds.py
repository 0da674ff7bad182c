"""Seeds: the matches that a solver picks and their neighbours confirm, each with its local affine map."""

from typing import NamedTuple

import torch
from torch import Tensor

from s3match.graph import edges as geometry
from s3match.graph.association import AssociationGraph, gather
from s3match.graph.construction import Candidates, one_to_one
from s3match.graph.neighbours import nearest
from s3match.graph.spectral import balanced_smac

SEED_NEIGHBOURS = 16
MIN_SUPPORT = 2.0  # neighbours that agree with a seed's local map
SHIFT_TOLERANCE = (4.0, 0.1)  # px + share of the distance to those neighbours
RATING = (12.0, 0.46)  # the slope, and the share of agreeing neighbours at even odds


class Seeds(NamedTuple):
    """M slots for each of P pairs; an empty slot has confidence zero."""

    index_a: Tensor  # (P, M)
    index_b: Tensor  # (P, M)
    confidence: Tensor  # (P, M)
    linear: Tensor  # (P, M, 2, 2)


def _affinities(candidates: Candidates) -> tuple[Tensor, Tensor]:
    """Of candidates (P, C), and of edges (P, C, K) compared under the dominant turn and zoom."""
    graph, unary = candidates.graph, candidates.probability.sqrt()
    edges = geometry.find_edges(graph, candidates.positions)
    similarity = geometry.dominant_similarity(edges, unary[..., None] * gather(unary, graph.neighbours))
    return unary, geometry.affinity(edges, geometry.disagreement(edges, similarity), geometry.LOOSE)


def spectral_scores(candidates: Candidates) -> Tensor:
    """Balanced SMAC's score (P, C) of each candidate."""
    return balanced_smac(candidates.graph, *_affinities(candidates))


def promise(candidates: Candidates) -> Tensor:
    """The matching objective xᵀWx (P,) at the descriptors' own probabilities: a cheap way to rank pairs of views."""
    _, pairwise = _affinities(candidates)
    x = candidates.probability
    return (x * (pairwise * gather(x, candidates.graph.neighbours)).sum(2)).sum(1)


def choose(graph: AssociationGraph, scores: Tensor, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """The one-to-one matches above `threshold`, as index_a, index_b and score (P, M), best first."""
    scores = torch.where(graph.valid & (scores > threshold), scores, 0)
    scores = scores * one_to_one(graph.index_a, graph.index_b, scores, graph.n_a, graph.n_b)
    scores, kept = scores.topk(min(graph.n_a, graph.n_b, scores.shape[1]))
    return gather(graph.index_a, kept), gather(graph.index_b, kept), scores


def confirm(
    points_a: Tensor,
    points_b: Tensor,
    index_a: Tensor,
    index_b: Tensor,
    confidence: Tensor,
    start: Tensor | None = None,
    rate: bool = False,
) -> Seeds:
    """Fit each match's local map to the matches around it, and drop it unless several agree.

    The fit begins at the maps `start` (P, M, 2, 2), or else at the dominant turn and zoom.
    Spectral scores only rank candidates, and are as high for unrelated images. With `rate`, the share of agreeing
    neighbours replaces them, through a logistic curve fitted on scenes held out of training.
    """
    positions = torch.cat([gather(points_a, index_a), gather(points_b, index_b)], -1)
    valid = confidence > 0
    neighbours = nearest(positions, positions, valid, SEED_NEIGHBOURS)
    graph = AssociationGraph(index_a, index_b, valid, neighbours, points_a.shape[1], points_b.shape[1])
    edges = geometry.find_edges(graph, positions)
    weights = gather(confidence, neighbours)
    if start is None:
        local = geometry.fit_local_affine(edges, weights, geometry.dominant_similarity(edges, weights), rounds=3)
    else:
        local = geometry.fit_local_affine(edges, weights, start, rounds=2)
    support = local.agreement.sum(2)
    reach = (local.agreement * edges.length).sum(2) / support.clamp_min(1e-3)
    fits = geometry.squared_norm(local.shift) < (SHIFT_TOLERANCE[0] + SHIFT_TOLERANCE[1] * reach).square()
    xx, xy, yx, yy = local.linear.flatten(2).unbind(-1)
    kept = valid & fits & (support > MIN_SUPPORT) & (xx * yy - xy * yx > 0.02)
    # A seed also needs neighbours that are seeds themselves.
    kept = kept & ((local.agreement * gather(kept, neighbours)).sum(2) > MIN_SUPPORT - 1)
    if rate:
        confidence = torch.sigmoid(RATING[0] * (support / SEED_NEIGHBOURS - RATING[1]))
        kept = kept & (confidence > 0.5)
    return Seeds(index_a, index_b, confidence * kept, local.linear)
