"""What `s3match train` does with its options."""

import argparse
from dataclasses import replace

import torch

from s3match.devices import resolve_device
from s3match.graph.scgm import Scgm
from s3match.network.model import Architecture, Network
from s3match.training.budget import Budget
from s3match.training.network import FINE_TUNING_RATE, RATE, train_network
from s3match.training.photos import load_photos
from s3match.training.scgm import train_scgm
from s3match.weights import load_weights

SCGM_SHARE = 0.15  # of the budget, when both are trained


def _share(budget: Budget, share: float) -> Budget:
    return replace(budget, minutes=budget.minutes * share, steps=budget.steps and max(1, round(budget.steps * share)))


def train(options: argparse.Namespace) -> None:
    budget, device = Budget(options.minutes, options.steps, options.seed), resolve_device(options.device)
    torch.manual_seed(options.seed)
    network, scgm = (Network(Architecture()), None) if options.scratch else load_weights(options.init)[:2]
    photos, held_out = load_photos(options.data, options.seed, options.exclude)
    share = {"photos": SCGM_SHARE, "network": 0, "scgm": 1}[options.model]
    if share < 1:
        rate = options.rate or (RATE if options.scratch else FINE_TUNING_RATE)
        log = train_network(
            network, photos, held_out, options.out, _share(budget, 1 - share), device, rate, not options.no_quality_loss
        )
    if share > 0:
        scgm = scgm or Scgm(network.architecture.descriptor)
        log = train_scgm(network, scgm, photos, held_out, options.out, _share(budget, share), device)
    print(", ".join(f"{name} {value:.4g}" for name, value in log[-1].items()))
