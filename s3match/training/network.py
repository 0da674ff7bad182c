"""Training the network on warped photos."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from s3match.network.model import Network
from s3match.training import workers
from s3match.training.budget import Budget, fit
from s3match.training.muon import Muon
from s3match.training.objective import network_losses
from s3match.training.views import Distortion, random_pair
from s3match.weights import save_weights

RATE, FINE_TUNING_RATE = 0.012, 0.002
VIEW_SIZE = 320  # px
PAIRS = 3  # a step on a CPU; a GPU takes GPU_PAIRS
GPU_PAIRS = 16
AVERAGING = 0.998  # decay of the running average of weights, which is what is saved
VALIDATION_BATCHES = 6


def train_network(
    network: Network,
    photos: Sequence[np.ndarray],
    held_out: Sequence[np.ndarray],
    out: Path,
    budget: Budget,
    device: torch.device,
    rate: float = RATE,
    quality_loss: bool = True,
) -> list[dict[str, float]]:
    """Write OUT/weights.safetensors at each checkpoint, and return the log. `network` ends as the saved average."""
    network = network.to(device)

    def average(old: list[Tensor], new: list[Tensor], count: Tensor) -> None:
        get_ema_multi_avg_fn(min(AVERAGING, int(count) / (int(count) + 10)))(old, new, count)

    averaged = AveragedModel(network, multi_avg_fn=average, use_buffers=True).requires_grad_(False)  # type: ignore[arg-type]

    def losses(model: Network, source: Sequence[np.ndarray], rng: np.random.Generator) -> dict[str, Tensor]:
        pairs = PAIRS if device.type == "cpu" else GPU_PAIRS
        chosen = np.resize(rng.choice(len(source), min(2 * pairs, len(source)), replace=False), (2, pairs))
        layers = chosen.T[: len(source)].tolist()
        made = [random_pair(rng, source[back], source[front], VIEW_SIZE, Distortion()) for back, front in layers]
        views, foreground, a_to_b = (torch.from_numpy(np.stack(part)).to(device) for part in zip(*made, strict=True))
        return network_losses(model, torch.cat(views.unbind(1)), torch.cat(foreground.unbind(1)), a_to_b, quality_loss)

    def step(rng: np.random.Generator) -> dict[str, Tensor]:
        averaged.update_parameters(network)
        return losses(network, photos, rng)

    def report() -> dict[str, float]:
        model, rng = averaged.get_submodule("module"), np.random.default_rng(0)
        assert isinstance(model, Network)
        save_weights(out / "weights.safetensors", model)
        recalls = [losses(model, held_out, rng)["recall"].item() for _ in range(VALIDATION_BATCHES)]
        return {"validation recall": float(np.mean(recalls))}

    both = torch.nn.ModuleDict({"network": network, "averaged": averaged})
    log = fit(both, Muon(network, rate), step, report, out, "network", budget)
    network.load_state_dict(averaged.module.state_dict())
    workers.share(network)
    return log
