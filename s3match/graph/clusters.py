"""Clusters: the sets of matches that one smooth map joins."""

from typing import NamedTuple

import torch
from torch import Tensor

from s3match.graph import edges as geometry
from s3match.graph.association import AssociationGraph
from s3match.graph.neighbours import nearest

NEIGHBOURS = 12
AGREEMENT, LONGEST_EDGE = 0.3, 90.0  # the affinity that joins two matches; px
ROUNDS = 5  # of merging; each leaves about a quarter as many pieces


class Clusters(NamedTuple):
    labels: Tensor  # (P, M) the index of the first match of each one's cluster
    neighbours: Tensor  # (P, M, K)
    edges: geometry.Edges  # to those
    disagreement: Tensor  # (P, M, K) px², of the edges with each match's local map

    def total(self, values: Tensor) -> Tensor:
        """Each match's sum (P, M) of `values` (P, M) over its cluster."""
        values = values.to(self.disagreement.dtype)
        return torch.zeros_like(values).scatter_add(1, self.labels, values).gather(1, self.labels)


def find_clusters(positions: Tensor, linear: Tensor, valid: Tensor) -> Clusters:
    """Of matches (P, M, 4) with local maps (P, M, 2, 2)."""
    neighbours = nearest(positions, positions, valid, NEIGHBOURS)
    labels = torch.arange(valid.shape[1], device=valid.device).expand_as(valid)
    edges = geometry.find_edges(AssociationGraph(labels, labels, valid, neighbours, *[valid.shape[1]] * 2), positions)
    disagreement = geometry.disagreement(edges, linear)
    joined = (geometry.affinity(edges, disagreement, geometry.TIGHT) > AGREEMENT) & (edges.length < LONGEST_EDGE)
    heads = torch.where(joined, neighbours, labels[..., None]).flatten(1)
    for _ in range(ROUNDS):
        ends = labels.repeat_interleave(NEIGHBOURS, 1), labels.gather(1, heads)
        labels = labels.scatter_reduce(1, torch.maximum(*ends), torch.minimum(*ends), "amin")
        for _ in range(3):
            labels = labels.gather(1, labels)
    return Clusters(labels, neighbours, edges, disagreement)
