"""Accuracy and time of s3match.graph.solve and of pygmtools' solvers, on the same dense matrices.

python -m eval.graph_peers
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pygmtools
from numpy.typing import NDArray
from scipy import sparse

from eval.graph_problems import Problem, point_sets, random_graphs
from s3match.graph import solve

FAMILIES: dict[str, Callable[[np.random.Generator, int], Problem]] = {
    "2n edges, σ = 0.5": lambda rng, n: random_graphs(rng, n, 2 * n, 0.5),
    "n²/10 edges, σ = 2": lambda rng, n: random_graphs(rng, n, n**2 // 10, 2),
    "point sets": lambda rng, n: point_sets(rng, n, 0.15 / n**0.5),
}


def solve_with_peer(solver: Callable[..., NDArray], affinity: NDArray, n_a: int, n_b: int) -> NDArray:
    # pygmtools numbers pairs column by column, so it sees our matrix as that of the two graphs swapped.
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.argwhere(pygmtools.hungarian(solver(affinity, n_b, n_a)).T)


SOLVERS: dict[str, Callable[[NDArray, int, int], NDArray]] = {
    "s3match": solve,
    "RRWM": partial(solve_with_peer, pygmtools.rrwm),
    "IPFP": partial(solve_with_peer, pygmtools.ipfp),
    "SM": partial(solve_with_peer, pygmtools.sm),
}


def compare(family: str, n: int, trials: int) -> NDArray:
    """Each solver's mean accuracy and processor seconds, (len(SOLVERS), 2)."""
    results = np.empty((trials, len(SOLVERS), 2))
    for trial in range(trials):
        problem = FAMILIES[family](np.random.default_rng(trial), n)
        symmetric = problem.affinity + problem.affinity.T  # pygmtools assumes it
        affinity = symmetric.toarray() if isinstance(symmetric, sparse.sparray) else symmetric
        for index, solver in enumerate(SOLVERS.values()):
            start = time.process_time()
            matches = solver(affinity, n, n)
            results[trial, index] = problem.accuracy(matches), time.process_time() - start
    return results.mean(0)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[20, 50, 100])
    parser.add_argument("--total-nodes", type=int, default=1000, help="sets the number of problems of each size")
    args = parser.parse_args(argv)

    compare("point sets", 5, 1)  # warms up every solver
    print("| Problems | Nodes | " + " | ".join(SOLVERS) + " |")
    print("|---" * (2 + len(SOLVERS)) + "|")
    for family in FAMILIES:
        for n in args.nodes:
            results = compare(family, n, max(1, args.total_nodes // n))
            cells = (
                f"{100 * accuracy:.1f}%, {1000 * seconds:.{2 if seconds < 0.01 else 0}f} ms"
                for accuracy, seconds in results
            )
            print(f"| {family} | {n} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
