"""Which images may overlap, from our own descriptors: VLAD makes a shortlist, and a small match ranks it."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SKETCH_KEYPOINTS = 768
AROUND, AGREEING = 8, 3  # a match counts if this many of the matches around it are around it in both images
WORDS = 64
KMEANS_STEPS = 10
BLOCK = 256  # images compared with all others at a time


def overlap_score(points_a: Tensor, descriptors_a: Tensor, points_b: Tensor, descriptors_b: Tensor) -> float:
    """The number of mutual nearest neighbours that keep their neighbours. The fraction breaks ties."""
    if min(len(descriptors_a), len(descriptors_b)) == 0:
        return 0.0
    similarity = descriptors_a @ descriptors_b.T
    best = similarity.amax(1)
    partners = torch.from_numpy(similarity.numpy().argmax(1))
    mutual = (similarity.amax(0)[partners] == best).nonzero()[:, 0]
    if len(mutual) <= 2 * AROUND:
        return 0.0
    near = []
    for points in points_a[mutual], points_b[partners[mutual]]:
        distances = torch.cdist(points, points)
        near.append(distances <= torch.from_numpy(np.partition(distances.numpy(), AROUND)[:, AROUND, None]))
    agreeing = (near[0] & near[1]).sum(1) - 1
    return float((agreeing >= AGREEING).sum() + agreeing.float().mean() / AROUND)


def learn_words(descriptors: np.ndarray) -> np.ndarray:
    """Centres (WORDS, D) of a sample of unit descriptors, by seeded k-means."""
    sample = torch.from_numpy(descriptors).float()
    words = sample[np.random.default_rng(0).integers(len(sample), size=WORDS).tolist()]
    for _ in range(KMEANS_STEPS):
        members = _members(sample, words)
        words = (members @ sample + words) / (members.sum(1, keepdim=True) + 1)
    return words.numpy()


def _members(descriptors: Tensor, words: Tensor) -> Tensor:
    return F.one_hot((descriptors @ F.normalize(words, dim=1).T).argmax(1), len(words)).T.float()


def vlad(descriptors: np.ndarray, words: np.ndarray) -> np.ndarray:
    """One unit vector for an image: its descriptors' residuals, summed and normalised for each word."""
    local, centres = torch.from_numpy(descriptors).float(), torch.from_numpy(words)
    members = _members(local, centres)
    residuals = members @ local - members.sum(1, keepdim=True) * centres
    return F.normalize(F.normalize(residuals, dim=1).flatten(), dim=0).numpy()


def most_similar(vectors: np.ndarray, count: int) -> Iterator[tuple[int, int]]:
    """Each row's index with those of the `count` other rows most like it."""
    for start in range(0, len(vectors), BLOCK):
        for index, similarity in enumerate(vectors[start : start + BLOCK] @ vectors.T, start):
            similarity[index] = -np.inf
            yield from ((index, other) for other in np.argsort(-similarity, kind="stable")[:count].tolist())
