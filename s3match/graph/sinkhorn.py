"""Sinkhorn normalisation over the candidates of an association graph, with slack for unmatched nodes."""

import torch
from torch import Tensor

from s3match.graph.association import AssociationGraph

SMALLEST_SLACK = 1e-12  # where a node's candidates all underflow, it stays unmatched instead of dividing by zero
PADDING_LOGIT = -1e4


def sinkhorn(graph: AssociationGraph, logits: Tensor, iterations: int, slack: float = 0.0) -> Tensor:
    """Soft one-to-one assignment (P, C) from `logits` (P, C), in float32; zero at padding.

    `slack` is the logit of leaving two nodes unmatched, so a candidate with no rivals is more likely than not once
    its logit passes slack + log 2. Each node's candidates sum to at most one: exactly so in graph b, and in graph a
    as the iterations converge.
    """
    logits = (logits.float() - slack).masked_fill(~graph.valid, PADDING_LOGIT)
    index_a, index_b = graph.index_a, graph.index_b
    # Taking half of each node's peak from both sides prevents overflow, and starts clear winners at their limit.
    peak_a = logits.new_zeros(len(logits), graph.n_a).scatter_reduce(1, index_a, logits, "amax") / 2
    peak_b = logits.new_zeros(len(logits), graph.n_b).scatter_reduce(1, index_b, logits, "amax") / 2
    plan = torch.exp(logits - peak_a.gather(1, index_a) - peak_b.gather(1, index_b))
    slack_a, slack_b = torch.exp(-peak_a) + SMALLEST_SLACK, torch.exp(-peak_b) + SMALLEST_SLACK
    for _ in range(iterations):
        plan, slack_a = _normalise(plan, slack_a, index_a)
        plan, slack_b = _normalise(plan, slack_b, index_b)
    return plan


def _normalise(plan: Tensor, slack: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    total = slack.scatter_add(1, index, plan)
    return plan / total.gather(1, index), slack / total
