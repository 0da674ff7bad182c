"""The sparse association graph: its nodes are candidate matches, and its edges join candidates that can support
each other."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class AssociationGraph:
    """C candidates for each of P pairs of graphs, with n_a and n_b nodes."""

    index_a: Tensor  # (P, C) the candidate's node in graph a
    index_b: Tensor  # (P, C)
    valid: Tensor  # (P, C) false for padding
    neighbours: Tensor  # (P, C, K) into the candidates; directed
    n_a: int
    n_b: int


def gather(values: Tensor, index: Tensor) -> Tensor:
    """Rows of `values` (P, N, ...) at `index` (P, *shape), as (P, *shape, ...)."""
    pairs, rows = values.shape[:2]
    # One flat index_select is several times faster than advanced indexing, forwards and backwards.
    flat = index if pairs == 1 else index.flatten(1) + rows * torch.arange(pairs, device=index.device)[:, None]
    return values.flatten(0, 1).index_select(0, flat.flatten()).view(*index.shape, *values.shape[2:])
