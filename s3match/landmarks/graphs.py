"""Graphs of landmarks, and their association graphs, in which every pair of nodes is a candidate."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from s3match.graph.association import AssociationGraph, gather
from s3match.landmarks.backbone import sample

DEGREE = 6  # edges from each landmark
SMALLEST_SPREAD = 0.02  # in view coordinates


@dataclass(frozen=True)
class Landmarks:
    """One side of P pairs, padded to N nodes."""

    patches: Tensor  # (P, G * G, dim) the backbone's features of the whole view
    features: Tensor  # (P, N, 5, dim) at each node, then around it
    layout: Tensor  # (P, N, 2) positions, with zero mean and unit spread
    valid: Tensor  # (P, N)

    @classmethod
    def at(cls, patches: Tensor, points: Tensor, valid: Tensor) -> Self:
        """The landmarks at `points` (P, N, 2), in view coordinates."""
        return cls(patches, sample(patches, points), standardise(points, valid.float()), valid)


def standardise(points: Tensor, weights: Tensor) -> Tensor:
    """`points` (P, N, 2), moved and scaled to zero mean and unit spread under `weights` (P, N)."""
    weights = (weights / weights.sum(1, keepdim=True).clamp(min=1e-9))[..., None]
    centred = points - (weights * points).sum(1, keepdim=True)
    return centred / ((weights * centred**2).sum((1, 2), keepdim=True) + SMALLEST_SPREAD**2).sqrt()


def squared_distances(points_a: Tensor, points_b: Tensor) -> Tensor:
    """Between (..., N, 2) and (..., M, 2), as (..., N, M)."""
    (x_a, y_a), (x_b, y_b) = points_a[..., None, :].unbind(-1), points_b[..., None, :, :].unbind(-1)
    return (x_a - x_b) ** 2 + (y_a - y_b) ** 2


def best_others(scores: Tensor, valid: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each node, the `count` other nodes with the highest `scores` (P, N, N), and which of them exist."""
    others = valid[:, None] & ~torch.eye(valid.shape[1], dtype=torch.bool, device=valid.device)
    best, nodes = scores.masked_fill(~others, -torch.inf).topk(min(count, valid.shape[1]))
    return nodes, best.isfinite()


def nearest_edges(nodes: Landmarks) -> tuple[Tensor, Tensor, Tensor]:
    """Offsets (P, N, K, 2), neighbours and validity (P, N, K) of the edges to each landmark's nearest others."""
    neighbours, edge_valid = best_others(-squared_distances(nodes.layout, nodes.layout), nodes.valid, DEGREE)
    return gather(nodes.layout, neighbours) - nodes.layout[:, :, None], neighbours, edge_valid


def all_candidates(valid_a: Tensor, valid_b: Tensor) -> AssociationGraph:
    """The association graph in which (i, j) is candidate i * n_b + j, as yet without edges."""
    valid = (valid_a[:, :, None] & valid_b[:, None]).flatten(1)
    n_a, n_b = valid_a.shape[1], valid_b.shape[1]
    slots = torch.arange(n_a * n_b, device=valid.device).expand_as(valid)
    return AssociationGraph(slots // n_b, slots % n_b, valid, slots[..., None][..., :0], n_a, n_b)


def edge_similarity(graph: AssociationGraph, similarity: Tensor) -> Tensor:
    """(f_i - f_k) · (g_j - g_l) for each edge (P, C, K) from (i, j) to (k, l), given f · g as `similarity` (P, C)."""
    i, j = graph.index_a[..., None], graph.index_b[..., None]
    node_k, node_l = graph.neighbours // graph.n_b, graph.neighbours % graph.n_b
    crossed = gather(similarity, i * graph.n_b + node_l) + gather(similarity, node_k * graph.n_b + j)
    return similarity[..., None] + gather(similarity, graph.neighbours) - crossed


def edge_mismatch(graph: AssociationGraph, layout_a: Tensor, layout_b: Tensor) -> Tensor:
    """How each edge's vectors in the two graphs differ, as (P, C, K, 3): relatively, in direction, and its length."""
    ends = torch.cat([gather(layout_a, graph.index_a), gather(layout_b, graph.index_b)], -1)
    x_a, y_a, x_b, y_b = (gather(end, graph.neighbours) - end[..., None] for end in ends.unbind(-1))
    square_a, square_b, dot = x_a**2 + y_a**2, x_b**2 + y_b**2, x_a * x_b + y_a * y_b
    total = square_a + square_b
    return torch.stack([(total - 2 * dot) / (total + 0.1), 1 - dot / (square_a * square_b + 1e-4).sqrt(), total], -1)
