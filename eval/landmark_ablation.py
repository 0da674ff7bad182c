"""Trains a landmark head for each ablation of SCGM (§5.4-5.6), and scores it on the test split.

python -m eval.landmark_ablation DATA OUT
"""

import argparse
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from eval.landmarks import make_problems, run, score
from eval.report import slug, table
from s3match.devices import resolve_device
from s3match.landmarks.backbone import BackboneSettings, load_backbone
from s3match.landmarks.datasets import read_annotations
from s3match.landmarks.head import Head, Settings, load_head
from s3match.landmarks.matching import match_views
from s3match.training.budget import Budget
from s3match.training.landmark_pairs import Recipe
from s3match.training.landmarks import choose_labelled, encode_all, labelled_links, train_head, training_photos

OUTLIERS = 10


@dataclass(frozen=True)
class Variant:
    recipe: Recipe = Recipe()
    backend: str = "ngm"
    labels: int = 0  # fine-tunes the variant named "full", for a third as many steps
    without: str | None = None  # a class
    photos_only: bool = False
    seed: int = 0


VARIANTS = {
    "full": Variant(),
    "seed-1": Variant(seed=1),
    "bbgm": Variant(backend="bbgm"),
    "no-contrastive": Variant(Recipe(contrastive_weight=0)),
    "no-mixing": Variant(Recipe(mix_rate=0)),
    "no-image-augmentation": Variant(Recipe(image_augmentation=False)),
    "no-graph-augmentation": Variant(Recipe(mix_rate=0, insertion_and_deletion=False)),
    "no-consensus": Variant(Recipe(consensus=False)),
    "photos-only": Variant(photos_only=True),
    "labels-20": Variant(labels=20),
    "labels-100": Variant(labels=100),
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder in the Willow or the VOC layout, with photos/ in it")
    parser.add_argument("out", type=Path, help="keeps each run, so that a second call resumes")
    parser.add_argument("variants", nargs="*", default=list(VARIANTS), help=f"{', '.join(VARIANTS)}, without-CLASS")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--pairs", type=int, default=100, help="of each class, at most")
    parser.add_argument("--device")
    args = parser.parse_args(argv)

    training, test = read_annotations(args.data, "train"), read_annotations(args.data, "test")
    known = VARIANTS | {f"without-{item.kind}": Variant(without=item.kind) for item in training}
    if unknown := set(args.variants) - set(known):
        parser.error(f"no variant named {', '.join(unknown)}")
    device = resolve_device(args.device)
    backbone = load_backbone(BackboneSettings(), device)
    clean, noisy = (make_problems(backbone, test, count, args.pairs, not count) for count in (0, OUTLIERS))
    # In this order, the labelled objects of every variant come first.
    training = choose_labelled(training, len(training))
    views = encode_all(backbone, training, [], training_photos(args.data, training, 0), 0)
    kinds = [item.kind for item in training] + [""] * (len(views) - len(training))

    rows = []
    for name in args.variants:
        variant = known[name]
        objects = [
            item
            for item, kind in zip(views, kinds, strict=True)
            if kind != variant.without and not (variant.photos_only and item.given)
        ]
        torch.manual_seed(variant.seed)
        tuned = bool(variant.labels)
        head = load_head(args.out / "full/landmarks.safetensors") if tuned else Head(Settings(variant.backend))
        budget = Budget(steps=max(1, args.steps // 3) if tuned else args.steps, seed=variant.seed)
        links = labelled_links(training[: variant.labels])
        train_head(head.to(device), objects, args.out / slug(name), budget, variant.recipe, links, tuned)
        method = partial(match_views, head)
        rows.append([name, *score(run(method, clean), clean, False), *score(run(method, noisy), noisy, True)])
    print(table(["Variant", *clean, "Accuracy", *noisy, f"F1, {OUTLIERS} outliers"], rows))


if __name__ == "__main__":
    main()
