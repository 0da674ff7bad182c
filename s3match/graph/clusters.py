"""Clusters: the sets of matches that one smooth map joins."""

import torch
from torch import Tensor

from s3match.graph import edges as geometry
from s3match.graph.association import AssociationGraph

AGREEMENT, LONGEST_EDGE = 0.3, 90.0  # the affinity that joins two matches; px
ROUNDS = 5  # of merging; each leaves about a quarter as many pieces


def find_clusters(positions: Tensor, linear: Tensor, valid: Tensor, neighbours: Tensor) -> Tensor:
    """The index (P, M) of the first match of each one's cluster.

    Matches (P, M, 4) have local maps (P, M, 2, 2), and may join their `neighbours` (P, M, K).
    """
    labels = torch.arange(valid.shape[1], device=valid.device).expand_as(valid)
    edges = geometry.find_edges(AssociationGraph(labels, labels, valid, neighbours, *[valid.shape[1]] * 2), positions)
    agreement = geometry.affinity(edges, geometry.disagreement(edges, linear), geometry.TIGHT)
    joined = (agreement > AGREEMENT) & (edges.length < LONGEST_EDGE)
    heads = torch.where(joined, neighbours, labels[..., None]).flatten(1)
    for _ in range(ROUNDS):
        ends = labels.repeat_interleave(neighbours.shape[2], 1), labels.gather(1, heads)
        labels = labels.scatter_reduce(1, torch.maximum(*ends), torch.minimum(*ends), "amin")
        for _ in range(3):
            labels = labels.gather(1, labels)
    return labels


def cluster_sum(values: Tensor, clusters: Tensor) -> Tensor:
    """Each match's total (P, M) of `values` (P, M) over its cluster."""
    return torch.zeros_like(values).scatter_add(1, clusters, values).gather(1, clusters)
