"""Training the head of `match_keypoints` by SCGM: without correspondence labels, or fine-tuning on a few (§5.4)."""

import time
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, permutations
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from s3match.devices import resolve_device
from s3match.images import read_rgb
from s3match.landmarks.backbone import Backbone, load_backbone
from s3match.landmarks.datasets import Annotation, read_annotations
from s3match.landmarks.head import SHIPPED, Head, Settings, load_head, save_head
from s3match.training.budget import Budget, fit
from s3match.training.graph_losses import hamming_loss, node_contrastive_loss, permutation_loss
from s3match.training.landmark_consensus import find_links
from s3match.training.landmark_pairs import PAIRS, Batch, Link, Recipe, random_batch
from s3match.training.landmark_views import Views, encode_views
from s3match.training.muon import Muon
from s3match.training.photos import load_photos

RATE = 0.02  # Muon's, for the back end
ENCODER_RATE, ENCODER_DECAY = 0.002, 0.3  # AdamW's; under Muon the encoder memorises
FINE_TUNING_SHARE = 0.25  # of those rates
INFORMED = 0.6  # share of the pairs in which the back end sees the encoder
EARLY_LAYER_WEIGHT = 0.2
CONSENSUS_STEPS = (100, 500)  # at which links between objects are found again
ENCODING_SHARE = 0.4  # of the minutes, at most
VIEW_MEMORY = 3 * 2**30  # bytes


def train_landmarks(
    data: Path,
    out: Path,
    *,
    minutes: float,
    seed: int = 0,
    device: str | torch.device | None = None,
    backend: str = "ngm",
    labels: int = 0,
    init: Path | None = None,
    steps: int | None = None,
) -> Path:
    """Train a head, or resume its training, and return OUT/landmarks.safetensors.

    `data` is a folder of photos, or is in the Willow or VOC layout, with any further photos under `photos/`. Only
    the training split is read, and the landmarks' names only for `labels` of its objects. Training starts from
    `init`; without it, from nothing, or from the shipped head if there are labels.
    """
    budget, target = Budget(minutes, steps, seed), resolve_device(device)
    annotations = read_annotations(data, "train")
    labelled = choose_labelled(annotations, labels)
    resumed = out / "landmarks.safetensors"
    torch.manual_seed(seed)
    head = load_head(init or SHIPPED) if init or labels else Head(Settings(backend))
    for other in [head, *([load_head(resumed)] if resumed.exists() else [])]:
        if other.settings.backend != backend:
            source = (init or SHIPPED) if other is head else resumed
            raise ValueError(f"{source} has the {other.settings.backend} back end, not {backend}")
    photos = training_photos(data, annotations, seed)
    out.mkdir(parents=True, exist_ok=True)

    backbone, start = load_backbone(head.settings.backbone, target), time.monotonic()
    seconds = np.inf if steps else 60 * minutes * ENCODING_SHARE
    unlabelled = [annotation for annotation in annotations if annotation not in labelled]
    objects = encode_all(backbone, labelled, unlabelled, photos, seed, seconds)
    left = max(minutes - (time.monotonic() - start) / 60, minutes * (1 - ENCODING_SHARE))
    budget = replace(budget, minutes=left)
    return train_head(head.to(target), objects, out, budget, Recipe(), labelled_links(labelled), bool(init or labels))


def training_photos(data: Path, annotations: Sequence[Annotation], seed: int) -> list[np.ndarray]:
    """Beside annotations only `photos/` is read, because the other images include the test split."""
    folder = data / "photos" if annotations else data
    return load_photos(folder, seed)[0] if folder.is_dir() else []


def choose_labelled(annotations: Sequence[Annotation], labels: int) -> list[Annotation]:
    """The first `labels` objects, taken two at a time from each kind in turn."""
    if labels and not 2 <= labels <= len(annotations):
        raise ValueError(
            f"labels must be from 2 to the number of training objects in the Willow or VOC layout, "
            f"which is {len(annotations)}, not {labels}"
        )
    seen: Counter[str] = Counter()
    turns = []
    for annotation in annotations:
        turns.append(seen[annotation.kind] // 2)
        seen[annotation.kind] += 1
    return [annotations[index] for index in np.argsort(turns, kind="stable")[:labels].tolist()]


def labelled_links(labelled: Sequence[Annotation]) -> list[Link]:
    """The true links among these objects, which `encode_all` puts first."""
    links = []
    for (index_a, a), (index_b, b) in permutations(enumerate(item.by_position() for item in labelled), 2):
        if a.kind == b.kind and len(nodes := a.shared_with(b)):
            links.append(Link(index_a, index_b, nodes))
    return links


def encode_all(
    backbone: Backbone,
    labelled: Sequence[Annotation],
    unlabelled: Sequence[Annotation],
    photos: Sequence[np.ndarray],
    seed: int,
    seconds: float = np.inf,
) -> list[Views]:
    """Views of all the labelled objects, then of as many other objects and photos as time and memory allow."""
    rest: list[Annotation | np.ndarray] = [*unlabelled, *photos]
    sources = [*labelled, *(rest[index] for index in np.random.default_rng(seed).permutation(len(rest)))]
    objects, deadline, memory = [], time.monotonic() + seconds, 0
    for source in tqdm(sources, "encoding", unit="image", leave=False):
        if isinstance(source, Annotation):
            image, points = read_rgb(source.image), source.by_position().points
        else:
            image, points = source, None
        rng = np.random.default_rng([seed, zlib.crc32(image.tobytes())])  # the same views in whatever company
        objects.append(encode_views(rng, backbone, image, points))
        memory += objects[-1].patches.nbytes
        if len(labelled) <= len(objects) < len(sources) and (time.monotonic() > deadline or memory > VIEW_MEMORY):
            tqdm.write(f"using a random {len(objects)} of {len(sources)} images, to bound time and memory")
            break
    return objects


def landmark_losses(head: Head, batch: Batch, informed: Tensor, recipe: Recipe) -> dict[str, Tensor]:
    """The terms of Eq. 12, and one that teaches the encoder where landmarks tend to lie."""
    graph, plans, nodes_a, nodes_b = head(batch.a, batch.b, informed, batch.labels)
    if head.settings.backend == "bbgm":
        # BBGM's interpolation constant is for a loss summed within each pair.
        matching = hamming_loss(plans[-1], batch.labels, graph.valid) * batch.labels.sum() / PAIRS
    else:
        *early, last = (permutation_loss(plan, batch.labels, graph.valid) for plan in plans)
        matching = last + EARLY_LAYER_WEIGHT * sum(early)
    projected_a, projected_b = (head.encoder.projection(nodes.embeddings) for nodes in (nodes_a, nodes_b))
    known = batch.landmark >= 0
    scores = torch.stack([nodes_a.scores, nodes_b.scores])[known]
    placing = F.binary_cross_entropy_with_logits(scores, batch.landmark[known], reduction="sum") / max(len(scores), 1)
    contrastive = recipe.contrastive_weight * node_contrastive_loss(projected_a, projected_b, batch.shared)
    return {"matching": matching, "contrastive": contrastive, "placing": placing}


def train_head(
    head: Head,
    objects: list[Views],
    out: Path,
    budget: Budget,
    recipe: Recipe,
    true_links: Sequence[Link] = (),
    fine_tune: bool = False,
) -> Path:
    share = FINE_TUNING_SHARE if fine_tune else 1.0
    optimiser = Muon(head.backend, RATE * share)
    encoder = {"lr": ENCODER_RATE * share, "weight_decay": ENCODER_DECAY}
    optimiser.add_param_group({"params": list(head.encoder.parameters()), **encoder})
    path, steps = out / "landmarks.safetensors", count()
    name = "landmarks-labelled" if true_links else "landmarks"  # a finished label-free run is not one to resume
    trained = fine_tune or (out / f"{name}.checkpoint").exists()
    found: list[Link] = []

    def step_losses(rng: Generator) -> dict[str, Tensor]:
        if recipe.consensus and next(steps) in ((0,) if trained else ()) + CONSENSUS_STEPS:
            found[:] = find_links(head.eval(), objects)
            head.train()
        links = true_links if true_links and (not found or rng.random() < 0.5) else found
        batch = random_batch(rng, objects, links, recipe)
        informed = torch.as_tensor(rng.random(PAIRS) < INFORMED, device=batch.labels.device)
        return landmark_losses(head, batch, informed, recipe)

    def report() -> dict[str, float]:
        save_head(path, head)
        return {}

    fit(head, optimiser, step_losses, report, out, name, budget)
    return path
