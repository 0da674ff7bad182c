"""The poster's figure: error against noise for each relaxation, with and without balancing.

python -m eval.graph_noise docs/graph-noise.png
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from eval.graph_problems import random_graphs
from s3match.graph import solve

NOISE = (0, 1, 2, 3, 4, 6)
METHODS = ("smac", "sm", "ga", "sdp")


def error_curve(method: str, balance: bool, nodes: int, trials: int) -> NDArray:
    """The percentage of nodes matched wrongly at each noise level. Every method gets the same problems."""
    errors = np.empty((len(NOISE), trials))
    for (level, noise), trial in product(enumerate(NOISE), range(trials)):
        problem = random_graphs(np.random.default_rng(trial), nodes, nodes**2 // 10, noise)
        errors[level, trial] = 1 - problem.accuracy(
            solve(problem.affinity, nodes, nodes, method, balance, polish=False)
        )
    return 100 * errors.mean(1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", type=Path, help="the image to write")
    parser.add_argument("--nodes", type=int, default=20)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--sdp-trials", type=int, default=3, help="each takes seconds a point")
    args = parser.parse_args(argv)

    figure = Figure(figsize=(9, 2.6), layout="constrained")
    panels = figure.subplots(1, len(METHODS), sharey=True, squeeze=False)[0]
    print("| Method | Balanced | " + " | ".join(f"σ = {noise}" for noise in NOISE) + " |")
    print("|---" * (2 + len(NOISE)) + "|")
    for panel, method in zip(panels, METHODS, strict=True):
        trials = args.sdp_trials if method == "sdp" else args.trials
        for balance, style, label in (False, "o--", "as given"), (True, "o-", "balanced"):
            errors = error_curve(method, balance, args.nodes, trials)
            panel.plot(NOISE, errors, style, label=label, markersize=4)
            cells = [method, "yes" if balance else "no", *(f"{error:.1f}" for error in errors)]
            print("| " + " | ".join(cells) + " |", flush=True)
        panel.set(title=f"{method.upper()} ({trials} trials)", xlabel="noise σ", ylim=(-3, 100))
    panels[0].set_ylabel("nodes matched wrongly, %")
    panels[-1].legend()
    figure.savefig(args.figure, dpi=100)


if __name__ == "__main__":
    main()
