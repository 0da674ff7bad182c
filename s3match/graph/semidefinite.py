"""The semidefinite relaxation (SDP): xxᵀ becomes any matrix X with [[1, xᵀ], [x, X]] positive semidefinite."""

import numpy as np
from numpy.typing import NDArray

from s3match.graph.affinity import Affinity
from s3match.graph.rounding import Degrees

MAX_PAIRS = 400
TOLERANCE = 1e-2  # rounding needs only the order of the scores


def semidefinite_relaxation(affinity: Affinity, degrees: Degrees) -> NDArray:
    """Soft assignments (n_a, n_b)."""
    try:
        import cvxpy as cp
    except ImportError as error:
        raise ImportError('method "sdp" needs cvxpy: pip install "s3match[sdp]"') from error

    pairs = degrees.n_a * degrees.n_b
    lifted = cp.Variable((pairs + 1, pairs + 1), PSD=True)
    x, outer = lifted[0, 1:], lifted[1:, 1:]
    constraints = [lifted[0, 0] == 1, cp.diag(outer) == x]
    nodes = np.divmod(np.arange(pairs), degrees.n_b)
    for node, limit, spare in zip(nodes, (degrees.limit_a, degrees.limit_b), degrees.spare, strict=True):
        degree = np.eye(node.max() + 1)[node].T @ x
        constraints.append(degree <= limit if spare else degree == limit)
        rivals = np.nonzero(np.triu(node[:, None] == node, 1))
        if limit == 1 and len(rivals[0]):
            constraints.append(outer[rivals] == 0)
    weights = np.stack([affinity.times(unit) for unit in np.eye(pairs)])
    objective = cp.Maximize(cp.sum(cp.multiply(weights / weights.max(), outer)))
    cp.Problem(objective, constraints).solve(solver=cp.SCS, eps=TOLERANCE)
    return np.asarray(x.value).reshape(degrees.n_a, degrees.n_b)
