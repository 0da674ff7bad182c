"""A caller's affinity matrix W: checked, brought into float32's range, and held densely or sparsely.

Pair (i, i') has index i * n_b + i'. Only the symmetric part of W counts in xᵀWx, so that is what `times` applies.
"""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.linalg.blas import ssymv

AffinityLike: TypeAlias = ArrayLike | sparse.sparray | sparse.spmatrix  # torch tensors are array-like

MAX_SPARSE_ENTRIES = 100_000_000
MAX_DENSE_PAIRS = 2**15  # 4 GiB in float32
DENSE_SHARE = 0.1  # of entries that are nonzero; below it, sparse products are faster
SAFE_SCALE = 100  # a dense float32 matrix whose peak is within this factor of 1 is not copied
BLOCK = 2**18  # entries handled at once, so that temporaries stay in cache


@dataclass(frozen=True)
class DenseAffinity:
    matrix: NDArray
    n_a: int
    n_b: int
    unit: float  # the caller's value for an entry of 1; 0 if all entries are 0
    symmetric: bool

    def times(self, scores: NDArray) -> NDArray:
        x = scores.astype(np.float32, copy=False).ravel()
        few = np.count_nonzero(x) < DENSE_SHARE * len(x)
        if self.symmetric and not few:
            return ssymv(1, self.matrix.T, x).reshape(scores.shape)  # reads half of the matrix
        used: slice | NDArray = np.flatnonzero(x) if few else slice(None)
        product = x[used] @ self.matrix[used]
        if not self.symmetric:
            product = (product + self.matrix[:, used] @ x[used]) / 2
        return product.reshape(scores.shape)

    def row_entries(self, chosen: NDArray) -> tuple[NDArray, NDArray]:
        """The values and columns of the entries in the rows where the boolean `chosen` is set."""
        values = self.matrix[chosen]
        return values, np.broadcast_to(np.arange(len(chosen)), values.shape)


@dataclass(frozen=True)
class SparseAffinity:
    matrix: sparse.coo_array
    n_a: int
    n_b: int
    unit: float

    @cached_property
    def transposed(self) -> sparse.coo_array:
        return self.matrix.T

    def times(self, scores: NDArray) -> NDArray:
        x = scores.astype(np.float32, copy=False).ravel()
        return ((self.matrix @ x + self.transposed @ x) / 2).reshape(scores.shape)

    def row_entries(self, chosen: NDArray) -> tuple[NDArray, NDArray]:
        entries = np.flatnonzero(chosen[self.matrix.row])
        return self.matrix.data[entries], self.matrix.col[entries]


Affinity = DenseAffinity | SparseAffinity


def read_affinity(affinity: AffinityLike, n_a: int, n_b: int) -> Affinity:
    """The affinity in float32, or a ValueError that says what is wrong with it. It may share the caller's memory."""
    matrix = _as_matrix(affinity)
    pairs = n_a * n_b
    if matrix.shape != (pairs, pairs):
        raise ValueError(
            f"affinity has shape {matrix.shape}, but graphs of {n_a} and {n_b} nodes need shape {(pairs, pairs)}"
        )
    if matrix.dtype.kind not in "biuf":
        raise ValueError(f"affinity must hold real numbers, not {matrix.dtype}")
    if not isinstance(matrix, np.ndarray):
        if matrix.nnz > MAX_SPARSE_ENTRIES:
            raise ValueError(f"affinity has {matrix.nnz:,} stored entries; the limit is {MAX_SPARSE_ENTRIES:,}")
        entries = matrix.tocoo(copy=False)
        rows, columns, values = entries.row, entries.col, entries.data
    elif pairs > MAX_DENSE_PAIRS:
        raise ValueError(f"a dense affinity has a limit of {MAX_DENSE_PAIRS:,} rows, not {pairs:,}; pass a sparse one")
    elif _is_dense(matrix):
        peak = _checked_peak(matrix)
        ready = matrix.dtype == np.float32 and matrix.flags.c_contiguous and 1 / SAFE_SCALE < peak < SAFE_SCALE
        values = matrix if ready else _divided(matrix, peak)
        return DenseAffinity(values, n_a, n_b, 1.0 if ready else peak, _is_symmetric(values))
    else:
        rows, columns = np.divmod(_nonzero(matrix), np.int32(pairs))
        values = matrix[rows, columns]
    peak = _checked_peak(values)
    coordinates = rows.astype(np.int32, copy=False), columns.astype(np.int32, copy=False)
    return SparseAffinity(sparse.coo_array((_divided(values, peak), coordinates), shape=matrix.shape), n_a, n_b, peak)


def _as_matrix(affinity: AffinityLike) -> NDArray | sparse.sparray:
    if sparse.issparse(affinity):
        return affinity
    # Importing torch would take more memory than a problem of 2,000 nodes.
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(affinity, torch.Tensor):
        return np.asarray(affinity)
    tensor = affinity.detach().cpu()
    if tensor.dtype in (torch.bfloat16, torch.float16):
        tensor = tensor.float()
    if tensor.layout == torch.strided:
        return tensor.numpy()
    tensor = tensor.to_sparse_coo().coalesce()
    return sparse.coo_array((tensor.values().numpy(), tuple(tensor.indices().numpy())), shape=tuple(tensor.shape))


def _is_dense(matrix: NDArray) -> bool:
    sample = matrix[:: 1 + len(matrix) // 61]
    return int(np.count_nonzero(sample != 0)) >= DENSE_SHARE * sample.size


def _is_symmetric(matrix: NDArray) -> bool:
    # One random probe is several times faster than comparing with the transpose.
    probe = np.random.default_rng(0).standard_normal(len(matrix), dtype=np.float32)
    forward, backward = matrix @ probe, probe @ matrix
    return bool(np.linalg.norm(forward - backward) <= 1e-5 * np.linalg.norm(forward))


def _nonzero(matrix: NDArray) -> NDArray:
    """Flat indices of the nonzero entries; np.nonzero is many times slower on floats than on booleans."""
    step = 1 + BLOCK // len(matrix)
    starts = range(0, len(matrix), step)
    return np.concatenate([np.flatnonzero(matrix[s : s + step] != 0) + s * len(matrix) for s in starts], dtype=np.int32)


def _checked_peak(values: NDArray) -> float:
    low, peak = float(values.min(initial=0)), float(values.max(initial=0))
    if np.isnan(peak):
        raise ValueError("affinity contains NaN")
    if np.isinf(peak) or np.isinf(low):
        raise ValueError("affinity contains an infinite value")
    if low < 0:
        raise ValueError(f"affinity contains a negative value ({low:g}); pass similarities, such as exp(-cost)")
    return peak


def _divided(values: NDArray, peak: float) -> NDArray:
    scaled = np.empty(values.shape, np.float32)
    return np.divide(values, peak or 1.0, out=scaled, dtype=np.result_type(values, scaled))
