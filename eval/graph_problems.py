"""Random graph matching problems with a planted answer."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.spatial import KDTree


@dataclass(frozen=True)
class Problem:
    affinity: sparse.csr_array | NDArray
    truth: NDArray  # (n,) each node's partner in graph b

    def accuracy(self, matches: NDArray) -> float:
        """The share of nodes with the right partner."""
        return float((self.truth[matches[:, 0]] == matches[:, 1]).sum() / len(self.truth))


def random_graphs(rng: np.random.Generator, n: int, edges: int, noise: float) -> Problem:
    """The poster's: directed edges weighted U[0, 1], a shuffled copy with U[0, noise] added, and W = exp(-Δ²)."""
    tail, offset = np.divmod(rng.choice(n * (n - 1), edges, replace=False), n - 1)
    ends = np.stack([tail, (tail + 1 + offset) % n]).astype(np.int32)
    truth = rng.permutation(n).astype(np.int32)
    weights = rng.random(edges, np.float32)
    similarity = np.exp(-((weights[:, None] - weights - noise * rng.random(edges, np.float32)) ** 2))
    rows, columns = (ends[:, :, None] * n + truth[ends][:, None]).reshape(2, -1)
    return Problem(sparse.csr_array((similarity.ravel(), (rows, columns)), shape=(n * n, n * n)), truth)


def point_sets(rng: np.random.Generator, n: int, noise: float) -> Problem:
    """Complete graphs on points in the unit square and a jittered copy, compared by edge length. W is fully dense."""
    points_a, points_b, truth = _jittered_points(rng, n, noise)
    length_a, length_b = (np.linalg.norm(p[:, None] - p, axis=2).astype(np.float32) for p in (points_a, points_b))
    affinity = np.exp(-(((length_a[:, None, :, None] - length_b[:, None]) / 0.1) ** 2))
    nodes = np.arange(n)
    affinity[nodes, :, nodes] = affinity[:, nodes, :, nodes] = 0
    return Problem(affinity.reshape(n * n, n * n), truth)


def candidate_lists(rng: np.random.Generator, n: int, noise: float, candidates: int = 10, degree: int = 6) -> Problem:
    """Nearest-neighbour graphs on jittered points, where each node may only match the few points nearest to it."""
    points_a, points_b, truth = _jittered_points(rng, n, noise)
    partners = KDTree(points_b).query(points_a, candidates)[1]
    tail = np.arange(n).repeat(degree)[:, None, None]
    head = KDTree(points_a).query(points_a, degree + 1)[1][:, 1:].reshape(-1, 1, 1)
    tail_b, head_b = partners[tail[:, 0, 0], :, None], partners[head[:, 0, 0], None]
    length_a = np.linalg.norm(points_a[tail] - points_a[head], axis=-1)
    length_b = np.linalg.norm(points_b[tail_b] - points_b[head_b], axis=-1)
    similarity = np.exp(-(((length_a - length_b) / (3 * noise)) ** 2)) * (tail_b != head_b)
    rows, columns = np.broadcast_arrays(tail * n + tail_b, head * n + head_b)
    return Problem(sparse.csr_array((similarity.ravel(), (rows.ravel(), columns.ravel())), shape=(n * n, n * n)), truth)


def _jittered_points(rng: np.random.Generator, n: int, noise: float) -> tuple[NDArray, NDArray, NDArray]:
    points, truth = rng.random((n, 2)), rng.permutation(n)
    return points, (points + rng.normal(0, noise, (n, 2)))[truth.argsort()], truth
