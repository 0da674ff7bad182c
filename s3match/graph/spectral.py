"""Spectral matching with affine constraints (SMAC; Cour, Srinivasan and Shi, "Balanced Graph Matching")."""

import torch
from torch import Tensor

from s3match.graph.association import AssociationGraph, gather
from s3match.graph.balancing import Product, balance_candidates, sum_by

CANDIDATE_SLACK = 8.0  # in candidates a node
SATURATION = 2.0  # in mean scores


def degree_projector(node: Tensor, valid: Tensor, n: int, slack: float) -> Product:
    """The projection of scores (P, C) onto those whose sum is the same at each of one graph's n nodes.

    This is Cx = tb with t free. `node` (P, C) gives each candidate's node, and `valid` (P, C) is 1, or 0 for padding.
    C has disjoint rows, so CCᵀ is diagonal and nothing needs inverting. With `slack`, each node has that many more
    candidates, of score zero, which take their share of the correction, so that a node can stay unmatched.
    """
    count = sum_by(valid, node, n)
    share = torch.where(count > 0, 1 / (count + slack), 0)
    weight = share / share.sum(1, keepdim=True).clamp_min(torch.finfo(share.dtype).tiny)

    def project(scores: Tensor) -> Tensor:
        degree = sum_by(scores, node, n)
        level = (degree * weight).sum(1, keepdim=True)
        return scores - ((degree - level) * share).gather(1, node) * valid

    return project


def balanced_smac(graph: AssociationGraph, unary: Tensor, pairwise: Tensor, iterations: int = 8) -> Tensor:
    """Scores (P, C) in [0, 1), higher for candidates that are more likely right, and 0 for padding.

    `unary` (P, C) and `pairwise` (P, C, K) are affinities in [0, 1]. This is power iteration on PWP, except that
    scores saturate, as the degree limits say they must. The plain eigenvector would keep only the strongest cluster.
    """
    valid = graph.valid.to(unary.dtype)
    unary = torch.where(graph.valid, unary, 0)
    usable = graph.valid[..., None] & gather(graph.valid, graph.neighbours)
    for node in graph.index_a, graph.index_b:
        usable &= node[..., None] != gather(node, graph.neighbours)
    links = balance_candidates(graph, torch.where(usable, pairwise, 0)) / 2
    heads = graph.neighbours.flatten(1)
    project_a = degree_projector(graph.index_a, valid, graph.n_a, CANDIDATE_SLACK)
    project_b = degree_projector(graph.index_b, valid, graph.n_b, CANDIDATE_SLACK)
    count = valid.sum(1, keepdim=True).clamp_min(1)

    scores = valid
    for _ in range(iterations):
        outward = (links * scores.gather(1, heads).view_as(links)).sum(2)
        inward = sum_by((links * scores[..., None]).flatten(1), heads, scores.shape[1])
        scores = project_a(project_b(unary * scores + outward + inward)).clamp_min(0)
        half = SATURATION * scores.sum(1, keepdim=True) / count
        scores = scores / (scores + half).clamp_min(torch.finfo(scores.dtype).tiny)
    return scores
