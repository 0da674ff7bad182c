"""SCGM's second stage of augmentation (§4.1), on graphs of N node slots with a validity mask (P, N)."""

import torch
from torch import Tensor

from s3match.graph.association import AssociationGraph, gather

MIX_RATE = 0.4  # λ


def _uniform(like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Drawn on the generator's device, so that one seed gives one result on every device."""
    device = like.device if generator is None else generator.device
    return torch.rand(like.shape, generator=generator, device=device).to(like.device)


def _shuffled(valid: Tensor, generator: torch.Generator | None) -> Tensor:
    """Each graph's valid slots in a random order, then the others."""
    return (_uniform(valid, generator) - 2 * valid).argsort(1)


def delete_nodes(valid: Tensor, rate: float | Tensor, generator: torch.Generator | None = None) -> Tensor:
    """The mask after dropping each node with probability `rate`; its partner in the other view becomes an outlier."""
    return valid & (_uniform(valid, generator) >= rate)


def insert_nodes(valid: Tensor, spare: Tensor, count: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """The mask after adding up to `count` (P,) nodes, drawn from the `spare` (P, N) slots that are not yet in use."""
    spare = spare & ~valid
    rank = _shuffled(spare, generator).argsort(1)
    return valid | (spare & (rank < count[:, None]))


def mix_nodes(
    features: Tensor, valid: Tensor, rate: float | Tensor = MIX_RATE, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Eq. 4 on view a's `features` (P, N, dim), at one `rate` or one for each pair (P, 1).

    Also returns each node's partner (P, N): a permutation, which takes valid nodes to valid nodes.
    """
    slots = valid.argsort(dim=1, descending=True, stable=True)
    partner = torch.empty_like(slots).scatter(1, slots, _shuffled(valid, generator))
    weight = torch.as_tensor(rate, dtype=features.dtype, device=features.device)[..., None]
    return features.lerp(gather(features, partner), weight), partner


def candidate_labels(graph: AssociationGraph, a_to_b: Tensor) -> Tensor:
    """One (P, C) at the true candidates, given each node's match `a_to_b` (P, n_a), which is -1 for an outlier."""
    return ((gather(a_to_b, graph.index_a) == graph.index_b) & graph.valid).float()


def mix_labels(graph: AssociationGraph, a_to_b: Tensor, partner: Tensor, rate: float | Tensor = MIX_RATE) -> Tensor:
    """The soft labels (P, C) of mixed nodes. Both matching losses are linear in their labels, so this gives Eq. 5."""
    return (1 - rate) * candidate_labels(graph, a_to_b) + rate * candidate_labels(graph, gather(a_to_b, partner))
