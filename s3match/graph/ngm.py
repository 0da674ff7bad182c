"""NGMv2 (Wang et al., Neural Graph Matching Network, 2021): matching as classifying the association graph's nodes."""

import torch
from torch import Tensor, nn

from s3match.graph.association import AssociationGraph, gather
from s3match.graph.sinkhorn import sinkhorn


def _perceptron(in_channels: int, channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_channels, channels), nn.ReLU(), nn.Linear(channels, channels), nn.ReLU())


def aggregate(messages: Tensor, neighbours: Tensor, affinity: Tensor) -> Tensor:
    """The mean over each candidate's K neighbours of affinity times message, each head weighting its own channels.

    `messages` is (P, C, channels), `neighbours` (P, C, K) and `affinity` (P, C, K, heads).
    """
    degree, heads = affinity.shape[2:]
    # Weighting every channel by every head and keeping the diagonal blocks is faster than a broadcast product.
    weighted = (affinity.mT @ gather(messages, neighbours)).unflatten(-1, (heads, -1))
    return weighted.diagonal(dim1=2, dim2=3).mT.flatten(2) / degree


class NgmLayer(nn.Module):
    """One convolution over the association graph, with a last channel that holds its soft assignment."""

    def __init__(
        self, in_channels: int, channels: int, heads: int = 1, sinkhorn_iterations: int = 20, temperature: float = 0.05
    ) -> None:
        super().__init__()
        if channels % heads:
            raise ValueError(f"{channels} channels cannot be shared equally among {heads} heads")
        self.sinkhorn_iterations, self.temperature = sinkhorn_iterations, temperature
        self.message = _perceptron(in_channels, channels)
        self.own = _perceptron(in_channels, channels)
        self.classifier = nn.Linear(channels, 1)

    def forward(self, x: Tensor, graph: AssociationGraph, affinity: Tensor) -> Tensor:
        """`x` (P, C, in_channels) and `affinity` (P, C, K, heads) to (P, C, channels + 1). Padding sends nothing."""
        x = self.own(x) + aggregate(self.message(x) * graph.valid[..., None], graph.neighbours, affinity)
        assignment = sinkhorn(graph, self.classifier(x)[..., 0] / self.temperature, self.sinkhorn_iterations)
        return torch.cat([x, assignment[..., None]], -1)
