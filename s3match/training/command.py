"""What `s3match train` does with its options."""

import argparse
from dataclasses import replace

import torch

from s3match.graph.scgm import Scgm
from s3match.network.model import Architecture, Network
from s3match.training import workers
from s3match.training.budget import Budget
from s3match.training.network import FINE_TUNING_RATE, RATE, train_network
from s3match.training.photos import load_photos
from s3match.training.scgm import train_scgm
from s3match.weights import load_weights

SCGM_SHARE = 0.15  # of the budget, when both are trained


def _share(budget: Budget, share: float) -> Budget:
    return replace(budget, minutes=budget.minutes * share, steps=budget.steps and max(1, round(budget.steps * share)))


def _train_for_photos(options: argparse.Namespace, device: torch.device) -> None:
    budget = Budget(options.minutes, options.steps, options.seed)
    torch.manual_seed(options.seed)
    network, scgm = (Network(Architecture()), None) if options.scratch else load_weights(options.init)[:2]
    if options.scratch and options.model == "scgm":
        network = load_weights().network
    photos = load_photos(options.data, options.seed, options.exclude)
    share = {"photos": SCGM_SHARE, "network": 0, "scgm": 1}[options.model]
    scores: dict[str, float] = {}
    if share < 1:
        rate, quality_loss = (
            options.rate or (RATE if options.scratch else FINE_TUNING_RATE),
            not options.no_quality_loss,
        )
        scores |= train_network(network, *photos, options.out, _share(budget, 1 - share), device, rate, quality_loss)[
            -1
        ]
    if share > 0:
        scgm = scgm or Scgm(network.architecture.descriptor)
        scores |= train_scgm(network, scgm, *photos, options.out, _share(budget, share), device)[-1]
    if workers.rank() == 0:
        validation = ", ".join(f"{name} {value:.3f}" for name, value in scores.items() if "validation" in name)
        print(f"wrote {options.out / 'weights.safetensors'}: {validation}")


def train(options: argparse.Namespace) -> None:
    with workers.joined(options.device) as device:
        if options.model != "landmarks":
            _train_for_photos(options, device)
            return
        from s3match.training.landmarks import train_landmarks

        chosen = {name: getattr(options, name) for name in ("minutes", "steps", "seed", "backend", "labels", "init")}
        print(f"wrote {train_landmarks(options.data, options.out, device=device, **chosen)}")
