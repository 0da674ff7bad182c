"""From two sets of described points to candidate matches and their association graph."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from s3match.graph.association import AssociationGraph, gather
from s3match.graph.neighbours import most_similar, nearest

PARTNERS = 2  # candidates that each node proposes
CANDIDATES_PER_NODE = 1.5
NEIGHBOURS = 16
NO_MATCH_LOGIT = 12.0  # competes with each node's partners in the dual softmax
IMPOSSIBLE = -10.0  # the logit of padding


class Nodes(NamedTuple):
    """One side of P pairs."""

    points: Tensor  # (P, N, 2) px
    valid: Tensor  # (P, N)
    scores: Tensor  # (P, N) logits
    descriptors: Tensor  # (P, N, S, D) at S scales; the product of two is a logit
    mean: Tensor  # (P, N, D) one descriptor for all scales; likewise
    context: Tensor  # (P, N, E) likewise


@dataclass(frozen=True)
class Candidates:
    """Candidate matches, most likely first."""

    graph: AssociationGraph
    positions: Tensor  # (P, C, 4) as x_a, y_a, x_b, y_b
    logits: Tensor  # (P, C) of the mean descriptors and the contexts together
    log_odds: Tensor  # (P, C, 2) log-probability among the partners of the node in a, and of the node in b

    @property
    def probability(self) -> Tensor:
        return self.log_odds.sum(-1).exp() * self.graph.valid


def _log_share(logits: Tensor, node: Tensor, nodes: int) -> Tensor:
    weights = (logits - NO_MATCH_LOGIT).exp()
    return (
        logits - NO_MATCH_LOGIT - weights.new_ones(len(node), nodes).scatter_add(1, node, weights).gather(1, node).log()
    )


def _partners(a: Nodes, b: Nodes) -> list[tuple[Tensor, Tensor]]:
    key_a, key_b = (torch.cat([side.mean, side.context], -1).mul_(side.valid[..., None]) for side in (a, b))
    return most_similar(key_a, key_b, PARTNERS)


def mutual_neighbours(a: Nodes, b: Nodes) -> tuple[Tensor, Tensor, Tensor]:
    """Each node of a (P, N), its best partner, and their dual softmax, which is zero unless the choice is mutual."""
    (logits_a, partners_a), (logits_b, partners_b) = _partners(a, b)
    index_b = partners_a[..., 0]
    index_a = torch.arange(index_b.shape[1], device=index_b.device).expand_as(index_b)
    share_a, share_b = (
        F.pad(logits, (0, 1), value=NO_MATCH_LOGIT).softmax(2)[..., 0] for logits in (logits_a, logits_b)
    )
    mutual = (gather(partners_b[..., 0], index_b) == index_a) & a.valid & gather(b.valid, index_b)
    return index_a, index_b, share_a * gather(share_b, index_b) * mutual


def find_candidates(a: Nodes, b: Nodes) -> Candidates:
    """Each node's best partners, both ways, ranked by dual softmax and joined to the nearest in both images."""
    (pairs, n_a), n_b, device = a.valid.shape, b.valid.shape[1], a.valid.device
    (logits_a, partners_a), (logits_b, partners_b) = _partners(a, b)
    from_a = torch.arange(n_a, device=device)[:, None] * n_b + partners_a
    from_b = torch.arange(n_b, device=device)[:, None] + partners_b * n_b
    codes, order = torch.cat([from_a.flatten(1), from_b.flatten(1)], 1).sort()
    index_a, index_b = codes // n_b, codes % n_b
    first = codes.diff(prepend=codes.new_full((pairs, 1), -1)) > 0
    valid = first & gather(a.valid, index_a) & gather(b.valid, index_b)
    logits = torch.where(valid, torch.cat([logits_a.flatten(1), logits_b.flatten(1)], 1).gather(1, order), IMPOSSIBLE)
    log_odds = torch.stack([_log_share(logits, index_a, n_a), _log_share(logits, index_b, n_b)], -1)

    kept = log_odds.sum(-1).topk(int(CANDIDATES_PER_NODE * max(n_a, n_b))).indices
    index_a, index_b, valid, logits, log_odds = (gather(x, kept) for x in (index_a, index_b, valid, logits, log_odds))
    positions = torch.cat([gather(a.points, index_a), gather(b.points, index_b)], -1)
    anchors = kept.shape[1] // 2  # the likelier half
    neighbours = nearest(positions, positions[:, :anchors], valid[:, :anchors], NEIGHBOURS)
    return Candidates(AssociationGraph(index_a, index_b, valid, neighbours, n_a, n_b), positions, logits, log_odds)


def one_to_one(index_a: Tensor, index_b: Tensor, scores: Tensor, n_a: int, n_b: int) -> Tensor:
    """Whether each candidate (P, C) has a positive score, and the best of both its nodes. Ties go to the first."""
    order = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
    winner = scores > 0
    for node, nodes in (index_a, n_a), (index_b, n_b):
        is_best = scores == scores.new_zeros(len(node), nodes).scatter_reduce(1, node, scores, "amax").gather(1, node)
        rank = torch.where(is_best, order, scores.shape[1])
        first = rank.new_full((len(node), nodes), scores.shape[1]).scatter_reduce(1, node, rank, "amin")
        winner = winner & (order == first.gather(1, node))
    return winner
