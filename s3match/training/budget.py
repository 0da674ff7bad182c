"""A seeded, resumable optimisation loop with a budget of time or steps, for any model."""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from s3match.storage import atomic
from s3match.training import workers

HOLD = 0.4  # share of the run at the full learning rate, which then falls linearly to zero
WARM_UP = 30  # steps
REPORTS = 24  # validations and checkpoints in a run, at least
LONGEST_GAP = 240.0  # s between checkpoints


@dataclass(frozen=True)
class Budget:
    """A run ends after `minutes`, resumed parts included. With `steps` it ends on those, and repeats exactly."""

    minutes: float = 60.0
    steps: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not self.minutes > 0 or (self.steps is not None and self.steps < 1):
            raise ValueError(f"the training budget must be positive, not {self.steps or self.minutes}")

    def progress(self, step: int, seconds: float) -> float:
        return min(1.0, step / self.steps if self.steps else seconds / 60 / self.minutes)


def fit(
    model: nn.Module,
    optimiser: torch.optim.Optimizer,
    step_losses: Callable[[np.random.Generator], dict[str, Tensor]],
    report: Callable[[], dict[str, float]],
    out: Path,
    name: str,
    budget: Budget,
) -> list[dict[str, float]]:
    """Minimise the sum of `step_losses`, resuming from OUT/NAME.checkpoint, and return the log.

    Entries of `step_losses` without a gradient are only logged. `report` runs at each checkpoint, with the model in
    evaluation mode: it saves the weights and returns validation scores.
    """
    out.mkdir(parents=True, exist_ok=True)
    checkpoint, rates = out / f"{name}.checkpoint", [group["lr"] for group in optimiser.param_groups]
    state: dict[str, Any] = {"step": 0, "seconds": 0.0, "log": []}
    if checkpoint.exists():
        try:
            state = torch.load(checkpoint, map_location="cpu", weights_only=True)
            model.load_state_dict(state.pop("model"))
            optimiser.load_state_dict(state.pop("optimiser"))
        except (RuntimeError, KeyError, EOFError, UnpicklingError) as error:
            raise ValueError(
                f"{checkpoint} is damaged or from another model: remove it, or use a new folder"
            ) from error
    torch.set_flush_denormal(True)  # softmax gradients underflow, and a CPU is very slow on denormal numbers
    start, recent = time.monotonic() - state["seconds"], defaultdict(list)
    progress = reported = budget.progress(state["step"], state["seconds"])
    pause = 1 if sys.stderr.isatty() else 30  # s between redraws
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(
        desc=name, total=1.0, initial=progress, bar_format=layout, mininterval=pause, disable=workers.rank() > 0
    ) as bar:
        while progress < 1:
            share = min((state["step"] + 1) / WARM_UP, 1.0) * min(1.0, (1 - progress) / (1 - HOLD))
            for group, rate in zip(optimiser.param_groups, rates, strict=True):
                group["lr"] = rate * share
            rng = np.random.default_rng([budget.seed, state["step"], workers.rank()])
            torch.default_generator.manual_seed(int(rng.integers(2**31)))
            model.train()
            for key, value in _descend(model, optimiser, step_losses(rng)).items():
                recent[key].append(value)
            state["step"] += 1
            seconds = workers.agreed(time.monotonic() - start)
            progress = budget.progress(state["step"], seconds)
            bar.update(progress - bar.n)
            if progress == 1 or progress - reported >= 1 / REPORTS or seconds - state["seconds"] > LONGEST_GAP:
                model.eval()
                with torch.no_grad():
                    scores = report() if workers.rank() == 0 else {}
                means = {key: float(np.mean(values)) for key, values in recent.items()}
                state["log"].append({"step": state["step"], "minutes": seconds / 60, **means, **scores})
                state["seconds"], reported = seconds, progress
                if workers.rank() == 0:
                    with atomic(checkpoint) as temporary:
                        parts = {"model": model.state_dict(), "optimiser": optimiser.state_dict()}
                        torch.save(state | parts, temporary)
                    _write_log(state["log"], out, name)
                bar.set_postfix(loss=means["loss"], **scores)
                recent.clear()
    torch.set_flush_denormal(False)
    model.eval()
    return state["log"]


def _descend(model: nn.Module, optimiser: torch.optim.Optimizer, terms: dict[str, Tensor]) -> dict[str, float]:
    loss = torch.stack([term for term in terms.values() if term.requires_grad]).sum()
    optimiser.zero_grad()
    loss.backward()
    workers.average_gradients(model)
    if nn.utils.clip_grad_norm_(model.parameters(), 5.0).isfinite():
        optimiser.step()
    return {key: value.item() for key, value in {"loss": loss, **terms}.items()}


def _write_log(log: list[dict[str, float]], out: Path, name: str) -> None:
    from matplotlib.figure import Figure

    with atomic(out / f"{name}.log.json") as temporary:
        temporary.write_text(json.dumps(log, indent=1))
    figure = Figure(figsize=(8, 5))
    axes = figure.subplots()
    for key in list(log[-1])[2:]:
        axes.plot([row["step"] for row in log], [row.get(key, np.nan) for row in log], label=key)
    axes.set(xlabel="step", yscale="log")
    axes.legend()
    with atomic(out / f"{name}.curves.png") as temporary:
        figure.savefig(temporary)
