"""What the HPatches and MegaDepth-1500 commands share."""

import argparse
from collections.abc import Sequence

from eval import commands, report
from eval.datasets import Pair
from eval.metrics import Record, auc
from eval.runner import Job, Runner

CORRECT_PX = 3.0


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = commands.new_parser(description, ["balanced"])
    commands.add_accuracy_options(parser)
    return parser


def evaluate(options: argparse.Namespace, title: str, pairs: Sequence[Pair]) -> dict[str, list[Record]]:
    """Each chosen method's records."""
    with Runner(options.jobs) as runner:
        jobs = [Job(method, options.device, options.seeds, not options.no_cache) for method in options.methods]
        return {job.method: [record for record, _ in runner.run(job, title, pairs, CORRECT_PX)] for job in jobs}


def auc_table(by_method: dict[str, list[Record]], thresholds: Sequence[int], unit: str, groups: dict[str, str]) -> str:
    """A row for each method and group. A group is the pairs whose kind starts with its prefix."""
    rows = []
    for method, records in by_method.items():
        for group, prefix in groups.items():
            if errors := [record.errors for record in records if record.kind.startswith(prefix)]:
                rows.append([method, group, len(errors), *(auc(errors, threshold) for threshold in thresholds)])
    return report.table(["Method", "Scenes", "Pairs", *(f"AUC@{limit}{unit}" for limit in thresholds)], rows)
