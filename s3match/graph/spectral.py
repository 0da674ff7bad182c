"""Balanced SMAC on a batch of sparse association graphs, with fixed sizes and on any device."""

from collections.abc import Callable

import torch
from torch import Tensor

from s3match.graph.association import AssociationGraph, gather
from s3match.graph.balancing import PARTIAL_SLACK, balancing_weights
from s3match.graph.eigenvectors import TINY, degree_correction

CANDIDATE_SLACK = 8.0  # in candidates a node
SATURATION = 2.0  # in mean scores


def balanced_smac(graph: AssociationGraph, unary: Tensor, pairwise: Tensor, iterations: int = 8) -> Tensor:
    """Scores (P, C) in [0, 1), higher for candidates that are more likely right, and 0 for padding.

    `unary` (P, C) and `pairwise` (P, C, K) are affinities in [0, 1]. This is power iteration on PWP, except that
    scores saturate, as the degree limits say they must. The plain eigenvector would keep only the strongest cluster.
    """
    valid = graph.valid.to(unary.dtype)
    unary = torch.where(graph.valid, unary, 0)
    usable = graph.valid[..., None] & gather(graph.valid, graph.neighbours)
    for node in graph.index_a, graph.index_b:
        usable &= node[..., None] != gather(node, graph.neighbours)
    links = balance_candidates(graph, torch.where(usable, pairwise, 0)) / 2
    heads = graph.neighbours.flatten(1)
    project_a = _candidate_projector(graph.index_a, valid, graph.n_a)
    project_b = _candidate_projector(graph.index_b, valid, graph.n_b)
    count = valid.sum(1, keepdim=True).clamp_min(1)

    scores = valid
    for _ in range(iterations):
        outward = (links * scores.gather(1, heads).view_as(links)).sum(2)
        inward = _sum_by((links * scores[..., None]).flatten(1), heads, scores.shape[1])
        scores = project_a(project_b(unary * scores + outward + inward)).clamp_min(0)
        half = SATURATION * scores.sum(1, keepdim=True) / count
        scores = scores / (scores + half + TINY)
    return scores


def balance_candidates(graph: AssociationGraph, pairwise: Tensor) -> Tensor:
    """The balanced form of `pairwise` (P, C, K), whose values lie in [0, 1]."""
    similarity = pairwise.flatten(1)
    size = similarity.shape[1]
    edge_a = _edge_numbers(graph.index_a, graph.neighbours, graph.n_a)
    edge_b = _edge_numbers(graph.index_b, graph.neighbours, graph.n_b)
    rows, columns = balancing_weights(
        lambda weights: _sum_by(similarity * weights.gather(1, edge_b), edge_a, size),
        lambda weights: _sum_by(similarity * weights.gather(1, edge_a), edge_b, size),
        torch.ones_like(similarity),
        PARTIAL_SLACK,
    )
    return (similarity * rows.gather(1, edge_a) * columns.gather(1, edge_b)).view_as(pairwise)


def _edge_numbers(node: Tensor, neighbours: Tensor, n: int) -> Tensor:
    """A number below C * K for each link (P, C * K), shared by the links that join the same two nodes."""
    tail, head = node[..., None], gather(node, neighbours)
    keys, order = (torch.minimum(tail, head) * n + torch.maximum(tail, head)).flatten(1).sort()
    numbers = (keys.diff(prepend=keys[:, :1]) != 0).cumsum(1)
    return torch.empty_like(order).scatter_(1, order, numbers)


def _candidate_projector(node: Tensor, valid: Tensor, n: int) -> Callable[[Tensor], Tensor]:
    correction = degree_correction(_sum_by(valid, node, n), CANDIDATE_SLACK)
    return lambda scores: scores - correction(_sum_by(scores, node, n)).gather(1, node) * valid


def _sum_by(values: Tensor, index: Tensor, size: int) -> Tensor:
    """Sums (P, size) of the `values` (P, N) that share an `index` (P, N)."""
    return values.new_zeros(len(values), size).scatter_add_(1, index, values)
