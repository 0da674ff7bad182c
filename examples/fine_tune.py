"""Fine-tune on a folder of your own photos, and compare: python examples/fine_tune.py PHOTOS OUT A B --minutes 30

Training needs no labels. A and B are two overlapping photos to try both weights on; further options go to
`s3match train`.
"""

import sys
from pathlib import Path

import s3match
import s3match.cli


def main(photos: str, out: str, path_a: str, path_b: str, *options: str) -> None:
    s3match.cli.main(["train", photos, out, *options])  # the same as the command `s3match train PHOTOS OUT`
    for name, weights in ("shipped", None), ("fine-tuned", Path(out, "weights.safetensors")):
        model = s3match.Matcher(weights=weights).match(path_a, path_b).fundamental()
        print(f"inliers with the {name} weights: {model.inliers.sum() if model else 0}")


if __name__ == "__main__":
    main(*sys.argv[1:])
