"""What each part of s3match adds: one table of a preset without it."""

from collections.abc import Sequence
from pathlib import Path

from eval import benchmark, commands, report
from eval.methods import PRESETS

REMOVALS = {
    "without attention": "attention=False",
    "without multi-scale descriptors": "scales=(1.0,)",
    "without SCGM (spectral solver)": "solver=spectral",
    "without refinement": "refine=False",
    "without alignment": "align=False",
    "features alone (nearest neighbours)": "solver=nearest,refine=False,align=False",
}


def variants(preset: str, no_quality_weights: Path | None = None) -> dict[str, str]:
    """Method names by row label."""
    removals = dict(REMOVALS)
    if no_quality_weights:
        removals["without the quality-score loss"] = f"weights={str(no_quality_weights)!r}"
    return {preset: preset} | {label: f"{preset}:{settings}" for label, settings in removals.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = commands.new_parser(__doc__)
    benchmark.add_set_options(parser, ["suite"])
    parser.add_argument("--preset", choices=PRESETS, default="balanced", help="the preset to take apart")
    parser.add_argument("--no-quality-weights", type=Path, metavar="PATH", help="weights trained without that loss")
    options = parser.parse_args(arguments)
    if options.no_quality_weights and not options.no_quality_weights.exists():
        raise FileNotFoundError(f"there is no {options.no_quality_weights}")
    rows = variants(options.preset, options.no_quality_weights)
    results = benchmark.evaluate(options, list(rows.values()))
    print(report.accuracy_table({label: results[method] for label, method in rows.items()}))


if __name__ == "__main__":
    commands.launch(main)
