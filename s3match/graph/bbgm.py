"""BBGM (Rolínek et al., 2020): a combinatorial quadratic solver, differentiated as a black box."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from s3match.graph.affinity import SparseAffinity
from s3match.graph.association import AssociationGraph, gather
from s3match.graph.polishing import polished_matching
from s3match.graph.rounding import Degrees

INTERPOLATION = 80.0  # λ
MARGIN = 1.0  # taken from the true matches' scores in training


def quadratic_match(graph: AssociationGraph, unary: Tensor, pairwise: Tensor) -> Tensor:
    """A 0/1 matching (P, C) with a locally highest sum of `unary` (P, C) and `pairwise` (P, C, K) scores.

    Scores may be negative, and a node that gains nothing stays unmatched. The solver runs on the CPU.
    """
    tensors = graph.index_a, graph.index_b, graph.valid, graph.neighbours, unary.float(), pairwise.float()
    problems = zip(*(tensor.numpy(force=True) for tensor in tensors), strict=True)
    return unary.new_tensor(np.stack([_solve(graph.n_a, graph.n_b, *problem) for problem in problems]))


def _solve(
    n_a: int, n_b: int, i: NDArray, j: NDArray, valid: NDArray, neighbours: NDArray, unary: NDArray, pairwise: NDArray
) -> NDArray:
    # n_a more columns let nodes stay unmatched. One more node on each side is always matched, and its edges carry
    # the unary scores: on the diagonal they would be missing from the gradient wherever x is 0.
    degrees = Degrees(n_a + 1, n_b + n_a + 1)
    size = degrees.n_a * degrees.n_b
    slots = i * degrees.n_b + j
    tails, edges = np.nonzero(valid[:, None] & valid[neighbours] & (pairwise != 0))
    rows = np.concatenate([slots[tails], slots[valid], [size - 1]])
    columns = np.concatenate([slots[neighbours[tails, edges]], np.full(valid.sum() + 1, size - 1)])
    values = np.concatenate([pairwise[tails, edges], unary[valid], [1 + n_a * np.abs(unary[valid]).max(initial=0)]])
    matrix = sparse.coo_array((values.astype(np.float32), (rows, columns)), shape=(size, size))
    affinity = SparseAffinity(matrix, degrees.n_a, degrees.n_b, 1.0)

    # Edges cannot vote for a start of no matches, so every candidate begins with a share, by its unary score.
    start = np.zeros((degrees.n_a, degrees.n_b), np.float32)
    start[i[valid], j[valid]] = np.exp(unary[valid] - unary[valid].max(initial=-np.inf))
    start /= start.sum(1, keepdims=True) + 1e-30
    start[-1, -1] = 1
    return polished_matching(affinity, affinity, affinity.times(start), degrees)[i, j] * valid


class _Blackbox(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graph: AssociationGraph, unary: Tensor, pairwise: Tensor) -> Tensor:
        matching = quadratic_match(graph, unary, pairwise)
        context.graph = graph
        context.save_for_backward(unary, pairwise, matching)
        return matching

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:  # type: ignore[override]
        unary, pairwise, matching = context.saved_tensors
        better = quadratic_match(context.graph, unary - INTERPOLATION * gradient, pairwise)
        edges, better_edges = (x[..., None] * gather(x, context.graph.neighbours) for x in (matching, better))
        return None, (matching - better) / INTERPOLATION, (edges - better_edges) / INTERPOLATION


def blackbox_match(graph: AssociationGraph, unary: Tensor, pairwise: Tensor, labels: Tensor | None = None) -> Tensor:
    """`quadratic_match`, with a gradient from solving again under scores moved against the loss's gradient.

    In training, `labels` (P, C) make the true matches win by a margin.
    """
    return _Blackbox.apply(graph, unary if labels is None else unary - MARGIN * labels, pairwise)
