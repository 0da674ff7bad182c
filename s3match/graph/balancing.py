"""Bistochastic balancing (Cour, Srinivasan and Shi, "Balanced Graph Matching").

Each entry W[ii', jj'] of an affinity is the similarity S[ij, i'j'] of edge ij in graph a and edge i'j' in graph b.
Scaling the rows and columns of S to equal sums weakens the edges that resemble many others.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from s3match.graph.association import AssociationGraph, gather

Product = Callable[[Tensor], Tensor]

CANDIDATE_SLACK = 2.0  # in units of a perfect similarity, 1
CANDIDATE_ROUNDS = 3


def balancing_weights(
    times: Product, transposed_times: Product, start: Tensor, rounds: int, slack: float
) -> tuple[Tensor, Tensor]:
    """The weights D and D' of step 2, for an S given by its products with a vector. `start` is the first D'.

    `slack` is added to every sum. Without it, an edge compared with only one other gets similarity 1, however unlike
    the two are.
    """

    def reciprocal(sums: Tensor) -> Tensor:
        return (sums + slack).reciprocal_().nan_to_num_(posinf=0.0)

    columns = start
    for _ in range(rounds):
        rows = reciprocal(times(columns))
        columns = reciprocal(transposed_times(rows))
    return rows, columns


def sum_by(values: Tensor, index: Tensor, size: int) -> Tensor:
    """Sums (P, size) of the `values` (P, N) that share an `index` (P, N)."""
    return values.new_zeros(len(values), size).scatter_add_(1, index, values)


def balance_candidates(graph: AssociationGraph, pairwise: Tensor) -> Tensor:
    """The balanced form of `pairwise` (P, C, K), whose values lie in [0, 1]."""
    similarity = pairwise.flatten(1)
    size = similarity.shape[1]
    edge_a = _edge_numbers(graph.index_a, graph.neighbours, graph.n_a)
    edge_b = _edge_numbers(graph.index_b, graph.neighbours, graph.n_b)
    rows, columns = balancing_weights(
        lambda weights: sum_by(similarity * weights.gather(1, edge_b), edge_a, size),
        lambda weights: sum_by(similarity * weights.gather(1, edge_a), edge_b, size),
        torch.full_like(similarity, 1 / CANDIDATE_SLACK),
        CANDIDATE_ROUNDS,
        CANDIDATE_SLACK,
    )
    return (similarity * rows.gather(1, edge_a) * columns.gather(1, edge_b)).view_as(pairwise)


def _edge_numbers(node: Tensor, neighbours: Tensor, n: int) -> Tensor:
    """A number below C * K for each link (P, C * K), shared by the links that join the same two nodes."""
    tail, head = node[..., None], gather(node, neighbours)
    keys, order = (torch.minimum(tail, head) * n + torch.maximum(tail, head)).flatten(1).sort()
    numbers = (keys.diff(prepend=keys[:, :1]) != 0).cumsum(1)
    return torch.empty_like(order).scatter_(1, order, numbers)
