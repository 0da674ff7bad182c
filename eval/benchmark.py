"""Accuracy of s3match and its peers on the benchmark sets."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from eval import commands, report
from eval.report import Results
from eval.runner import Job, Runner
from eval.sets import SETS, expand

WORST_PAIRS = 6


def add_set_options(parser: argparse.ArgumentParser, default_sets: Sequence[str]) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help="the folder with planar/, tourism/, wide/, ...")
    parser.add_argument("--sets", nargs="+", choices=["suite", "all", *SETS], default=default_sets, help="sets to run")
    parser.add_argument("--every", type=commands.positive, default=1, metavar="N", help="use each Nth pair only")
    commands.add_accuracy_options(parser)


def evaluate(options: argparse.Namespace, methods: Sequence[str], pictures: Path | None = None) -> Results:
    """Every method on the chosen sets, with its worst pairs drawn into `pictures`."""
    sets = {name: SETS[name].read(options.data)[:: options.every] for name in expand(options.sets)}
    results: Results = {method: {} for method in methods}
    with Runner(options.jobs) as runner:
        for method in results:
            job = Job(method, options.device, options.seeds, not options.no_cache)
            for name, pairs in sets.items():
                outcomes = list(runner.run(job, name, pairs, SETS[name].correct_px))
                results[method][name] = [record for record, _ in outcomes]
                if pictures:
                    from eval.plots import worst_pairs

                    worst_pairs(
                        pictures / f"worst-{report.slug(method)}-{name}.jpg", pairs, outcomes, name, WORST_PAIRS
                    )
    return results


def main(arguments: Sequence[str] | None = None) -> None:
    parser = commands.new_parser(__doc__, ["balanced"])
    add_set_options(parser, ["suite"])
    parser.add_argument("--out", type=Path, help="a folder for report.md, results.json and the plots")
    parser.add_argument("--no-plots", action="store_true", help="skip the error curves and the worst pairs")
    options = parser.parse_args(arguments)
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    pictures = None if options.no_plots else options.out
    results = evaluate(options, options.methods, pictures)
    text = report.markdown(results, options.seeds)
    print(text)
    if options.out:
        report.write_text(options.out / "report.md", text)
        report.save_json(options.out / "results.json", results)
    if pictures:
        from eval.plots import cumulative_errors

        cumulative_errors(pictures / "errors.png", results)


if __name__ == "__main__":
    commands.launch(main)
