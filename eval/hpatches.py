"""Homography estimation on HPatches, read in its published layout."""

from collections.abc import Sequence
from pathlib import Path

from eval import commands, published, report
from eval.datasets import read_hpatches

SHORT_SIDE = 480
THRESHOLDS_PX = (1, 3, 5, 10)
GROUPS = {"all": "", "illumination": "i_", "viewpoint": "v_"}
LEFT_OUT = (  # spelt as in the data set
    "i_contruction",
    "i_crownnight",
    "i_dc",
    "i_pencils",
    "i_whitebuilding",
    "v_artisans",
    "v_astronautis",
    "v_talent",
)
PUBLISHED_PAIRS = 540


def main(arguments: Sequence[str] | None = None) -> None:
    parser = published.new_parser(__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="holds a folder for each sequence")
    parser.add_argument("--short-side", type=commands.positive, default=SHORT_SIDE, help="images are resized to it")
    parser.add_argument("--all-sequences", action="store_true", help="keep the eight that are usually left out")
    options = parser.parse_args(arguments)
    skipped = () if options.all_sequences else LEFT_OUT
    pairs = read_hpatches(options.folder, options.short_side, skipped)
    print(
        f"HPatches layout: {len(pairs)} pairs (the usual protocol has {PUBLISHED_PAIRS}), short side "
        f"{options.short_side} px, leaving out {', '.join(skipped) or 'nothing'}.\n"
        "Error: mean displacement of the four corners, in resized pixels.\n"
        f"{report.estimator_protocol(options.seeds)}\n"
    )
    by_method = published.evaluate(options, "HPatches", pairs)
    print(published.auc_table(by_method, THRESHOLDS_PX, " px", GROUPS), report.planar_table(by_method), sep="\n\n")


if __name__ == "__main__":
    commands.launch(main)
