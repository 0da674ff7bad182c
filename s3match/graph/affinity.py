"""A caller's affinity matrix W: checked, brought into float32's range, and held densely or sparsely.

Pair (i, i') has index i * n_b + i'. Only the symmetric part of W counts in xᵀWx, so that is what `times` applies.
"""

import sys
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.linalg.blas import ssymv

type AffinityLike = ArrayLike | sparse.sparray | sparse.spmatrix  # torch tensors are array-like

MAX_SPARSE_ENTRIES = 100_000_000
MAX_DENSE_PAIRS = 2**15  # 4 GiB in float32
DENSE_SHARE = 0.1  # of entries that are nonzero; below it, sparse products are faster
SMALL_PAIRS = 2**9  # up to which dense products are faster, however few are nonzero
SAFE_SCALE = 100  # a dense float32 matrix whose peak is within this factor of 1 is not copied
INFINITY_BITS = 0x7F800000  # in float32
BLOCK = 2**18  # entries handled at once, so that temporaries stay in cache


class Rows(NamedTuple):
    """What W's rows say of K matches (i, i')."""

    paired: NDArray  # (K, K) their affinities with each other
    best: NDArray  # (K, K) the most that each could have with the other's node j, over all its partners j'
    total: float  # of the rows' entries
    nonzero: int


@dataclass(frozen=True)
class DenseAffinity:
    matrix: NDArray
    n_a: int
    n_b: int
    unit: float  # the caller's value for an entry of 1; 0 if all entries are 0
    symmetric: bool

    def times(self, scores: NDArray) -> NDArray:
        x = scores.astype(np.float32, copy=False).ravel()
        nonzero = (x != 0).nonzero()[0]
        few = len(nonzero) < DENSE_SHARE * len(x)
        if self.symmetric and not few:
            return ssymv(1, self.matrix.T, x).reshape(scores.shape)  # reads half of the matrix
        used: slice | NDArray = nonzero if few else slice(None)
        product = x[used] @ self.matrix[used]
        if not self.symmetric:
            product = (product + self.matrix[:, used] @ x[used]) / 2
        return product.reshape(scores.shape)

    def rows(self, pairs: NDArray) -> Rows:
        """`pairs` (K,) are ascending indices."""
        values = self.matrix[pairs]
        # A maximum over the first axis vectorises; over a short last one it does not.
        best = values.reshape(-1, self.n_b).T.copy().max(0).reshape(-1, self.n_a)[:, pairs // self.n_b]
        return Rows(values[:, pairs], best, float(values.sum()), int(np.count_nonzero(values != 0)))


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

    def rows(self, pairs: NDArray) -> Rows:
        chosen = np.zeros(self.n_a * self.n_b, bool)
        chosen[pairs] = True
        entries = np.flatnonzero(chosen[self.matrix.row])
        values, columns = self.matrix.data[entries], self.matrix.col[entries]
        rows, inside = pairs.searchsorted(self.matrix.row[entries]), chosen[columns]
        paired, best = (np.zeros((len(pairs), count), np.float32) for count in (len(pairs), self.n_a))
        np.add.at(paired, (rows[inside], pairs.searchsorted(columns[inside])), values[inside])
        np.maximum.at(best, (rows, columns // self.n_b), values)
        return Rows(paired, best[:, pairs // self.n_b], float(values.sum()), int(np.count_nonzero(values)))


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
    elif pairs <= SMALL_PAIRS or nonzero_share(matrix) >= DENSE_SHARE:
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


def nonzero_share(matrix: NDArray) -> float:
    """Of a large matrix, an estimate from some rows."""
    sample = matrix if len(matrix) <= SMALL_PAIRS else matrix[:: 1 + len(matrix) // 61]
    return int(np.count_nonzero(sample != 0)) / sample.size


@lru_cache(maxsize=8)
def _probe(size: int) -> NDArray:
    return np.random.default_rng(0).standard_normal(size, dtype=np.float32)


def _is_symmetric(matrix: NDArray) -> bool:
    # One random probe is several times faster than comparing with the transpose.
    forward = matrix @ _probe(len(matrix))
    difference = forward - _probe(len(matrix)) @ matrix
    return bool(difference @ difference <= 1e-10 * (forward @ forward))


def _nonzero(matrix: NDArray) -> NDArray:
    """Flat indices of the nonzero entries; np.nonzero is many times slower on floats than on booleans."""
    step = 1 + BLOCK // len(matrix)
    starts = range(0, len(matrix), step)
    return np.concatenate([np.flatnonzero(matrix[s : s + step] != 0) + s * len(matrix) for s in starts], dtype=np.int32)


def _checked_peak(values: NDArray) -> float:
    if values.dtype == np.float32:  # one pass: as bits, every fault is above every good value
        bits = values.view(np.uint32).max(initial=0)
        if bits < INFINITY_BITS:
            return float(bits.view(np.float32))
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
