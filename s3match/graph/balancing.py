"""Bistochastic balancing (Cour, Srinivasan and Shi, "Balanced Graph Matching").

Each entry W[ii', jj'] of an affinity is the similarity S[ij, i'j'] of edge ij in graph a and edge i'j' in graph b.
Scaling the rows and columns of S to equal sums weakens the edges that resemble many others.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from s3match.graph.affinity import BLOCK, DENSE_SHARE, Affinity, DenseAffinity, SparseAffinity, nonzero_share

if TYPE_CHECKING:
    from torch import Tensor

ROUNDS = 3
# Slack is in units of a perfect similarity, 1.
PARTIAL_SLACK = 2.0  # where each edge is compared with few others
FULL_SLACK = 1e-15  # where it is compared with many: only keeps the weights finite


def balancing_weights[Vector: (Tensor, NDArray)](
    times: Callable[[Vector], Vector],
    transposed_times: Callable[[Vector], Vector],
    ones: Vector,
    slack: float,
    rounds: int = ROUNDS,
) -> tuple[Vector, Vector]:
    """The weights D and D' of step 2, for an S given by its products with a vector shaped like `ones`.

    `slack` is added to every sum. Without it, an edge compared with only one other gets similarity 1, however unlike
    the two are.
    """
    columns = ones / max(slack, 1.0)
    for _ in range(rounds):
        rows = 1 / (times(columns) + slack)
        columns = 1 / (transposed_times(rows) + slack)
    return rows, columns


def balance_affinity(affinity: Affinity, rounds: int = ROUNDS) -> Affinity:
    """Steps 1 to 3. S is only ever another way of indexing W's values."""
    if isinstance(affinity, DenseAffinity):
        return replace(affinity, matrix=_balance_dense(affinity, rounds))
    return replace(affinity, matrix=_balance_sparse(affinity, rounds))


def _balance_dense(affinity: DenseAffinity, rounds: int) -> NDArray:
    n_a, n_b = affinity.n_a, affinity.n_b
    w = affinity.matrix.reshape(n_a, n_b, n_a, n_b)  # i, i', j, j'
    s = LinearOperator(
        (n_a**2, n_b**2),
        matvec=lambda weights: (w @ weights.reshape(n_b, n_b, 1)).sum(1),
        rmatvec=lambda weights: (weights.reshape(n_a, 1, 1, n_a) @ w).sum(0),
        dtype=np.float32,
    )
    rows, columns = _square_weights(s, nonzero_share(affinity.matrix) * w.size, rounds)
    balanced = np.empty_like(w)
    for node, weights in enumerate(rows.reshape(n_a, n_a)):
        np.multiply(w[node], weights[:, None], out=balanced[node])
        balanced[node] *= columns.reshape(n_b, 1, n_b)
    return balanced.reshape(affinity.matrix.shape)


def _balance_sparse(affinity: SparseAffinity, rounds: int) -> sparse.coo_array:
    n_a, n_b, w = affinity.n_a, affinity.n_b, affinity.matrix
    blocks = [slice(start, start + BLOCK) for start in range(0, w.nnz, BLOCK)]
    edge_a, edge_b = np.empty(w.nnz, np.int32), np.empty(w.nnz, np.int32)
    for block in blocks:
        tail, head = w.row[block], w.col[block]
        tail_a, head_a = tail // n_b, head // n_b
        edge_a[block] = tail_a * n_a + head_a
        edge_b[block] = (tail - tail_a * n_b) * n_b + head - head_a * n_b
    s = sparse.coo_array((w.data, (edge_a, edge_b)), shape=(n_a**2, n_b**2))
    rows, columns = _square_weights(s, int(np.count_nonzero(w.data)), rounds)
    balanced = np.empty_like(w.data)
    for block in blocks:
        balanced[block] = w.data[block] * rows.take(edge_a[block]) * columns.take(edge_b[block])
    return sparse.coo_array((balanced, w.coords), shape=w.shape)


def _square_weights(s: LinearOperator | sparse.coo_array, entries: float, rounds: int) -> tuple[NDArray, NDArray]:
    """D and D' once the graph with fewer edges has been given dummy ones, equally like all of the other's.

    Rectangular balancing would instead raise every surplus edge, however unlike any it could be matched to.
    """
    transposed = s.T
    used_a, used_b = s @ np.ones(s.shape[1], np.float32) > 0, transposed @ np.ones(s.shape[0], np.float32) > 0
    edges_a, edges_b = int(used_a.sum()), int(used_b.sum())
    if entries < DENSE_SHARE * edges_a * edges_b:
        return balancing_weights(s.dot, transposed.dot, np.ones(s.shape[1], np.float32), PARTIAL_SLACK, rounds)

    def padded(matrix: LinearOperator | sparse.coo_array, used: NDArray, dummies: int) -> Callable[[NDArray], NDArray]:
        # The last weight stands for all of a graph's dummies.
        return lambda weights: np.append(matrix @ weights[:-1] + dummies * weights[-1], weights[:-1][used].sum())

    rows, columns = balancing_weights(
        padded(s, used_b, max(edges_a - edges_b, 0)),
        padded(transposed, used_a, max(edges_b - edges_a, 0)),
        np.ones(s.shape[1] + 1, np.float32),
        FULL_SLACK,
        rounds,
    )
    return rows[:-1], columns[:-1]
