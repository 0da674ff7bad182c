"""Draw how cross-attention changes the score of each keypoint of a pair."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

import s3match
from eval import commands
from eval.views import read_rgb


def main(arguments: Sequence[str] | None = None) -> None:
    parser = commands.new_parser(__doc__)
    parser.add_argument("images", type=Path, nargs=2, metavar="IMAGE")
    parser.add_argument("picture", type=Path, metavar="PICTURE")
    parser.add_argument("--keep", type=float, default=1.0, help="the share kept of a's left and of b's right")
    options = parser.parse_args(arguments)
    a, b = map(read_rgb, options.images)
    images = a[:, : round(options.keep * a.shape[1])], b[:, -round(options.keep * b.shape[1]) :]
    matcher = s3match.Matcher(device=options.device)
    features = [matcher.extract(image) for image in images]
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, image, own, scores in zip(panels, images, features, matcher.attended_scores(*features), strict=True):
        axes.imshow(image.mean(2), "gray", alpha=0.6)
        dots = axes.scatter(*own.keypoints.T, c=scores / own.scores, s=6, cmap="RdYlBu", vmin=0.2, vmax=1.2)
        axes.set_axis_off()
    figure.colorbar(dots, ax=panels, shrink=0.7, label="attended score ÷ own score")
    figure.savefig(options.picture, dpi=100)


if __name__ == "__main__":
    commands.launch(main)
