"""SCGM's losses (§4.2): Eq. 12 is CONTRASTIVE_WEIGHT * node_contrastive_loss + the back end's matching loss."""

import torch
from torch import Tensor
from torch.nn import functional as F

CONTRASTIVE_WEIGHT = 0.2  # α
CONTRASTIVE_TEMPERATURE = 0.5
SMALLEST_PROBABILITY = 1e-6


def node_contrastive_loss(
    nodes_a: Tensor, nodes_b: Tensor, shared: Tensor, temperature: float = CONTRASTIVE_TEMPERATURE
) -> Tensor:
    """Eq. 9-11 on projected nodes (P, N, dim), where slot n is the same node in both views.

    Only the `shared` (P, N) nodes, which both views hold, take part (Eq. 8). Every other one of them in the batch,
    in either view, is a negative, so the cost is quadratic in their number.
    """
    nodes = F.normalize(torch.cat([nodes_a[shared], nodes_b[shared]]).float(), dim=-1)
    itself = torch.arange(len(nodes), device=nodes.device)
    logits = (nodes @ nodes.T / temperature).masked_fill(itself[:, None] == itself, -torch.inf)
    count = len(nodes) // 2
    return F.cross_entropy(logits.float(), itself.roll(count), reduction="sum") / max(count, 1)


def permutation_loss(assignment: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
    """NGMv2's loss: cross-entropy of the soft `assignment` against soft `labels`, all (P, C), per true match."""
    # A floor that is added, not clamped, leaves a gradient on the candidates that are most wrong.
    hit = (assignment + SMALLEST_PROBABILITY).log()
    miss = (1 - assignment + SMALLEST_PROBABILITY).log()
    return _per_match(-labels * hit - (1 - labels) * miss, labels, valid)


def hamming_loss(assignment: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
    """BBGM's loss: the wrong and the missing matches of a hard `assignment`, all (P, C), per true match."""
    return _per_match(assignment * (1 - labels) + (1 - assignment) * labels, labels, valid)


def _per_match(errors: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
    return (errors * valid).sum() / (labels * valid).sum().clamp(min=1)
