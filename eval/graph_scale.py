"""Accuracy, time and the process's peak memory on one large sparse problem (Linux).

python -m eval.graph_scale candidates
"""

import argparse
import resource
import time

import numpy as np

from eval.graph_problems import candidate_lists, random_graphs
from s3match.graph import solve


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["candidates", "edges"], help="10 candidates a node, or all pairs of edges")
    parser.add_argument("--nodes", type=int, default=2000)
    args = parser.parse_args(argv)

    rng, n = np.random.default_rng(0), args.nodes
    problem = candidate_lists(rng, n, 0.001) if args.problem == "candidates" else random_graphs(rng, n, 2 * n, 0.5)
    start = time.process_time()
    matches = solve(problem.affinity, n, n)
    seconds, kibibytes = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{problem.affinity.size:,} entries: {problem.accuracy(matches):.1%} right", end=", ")
    print(f"{seconds:.1f} s, {kibibytes * 1024 / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
