"""Undo a kornia warp from matches alone: python examples/kornia_tensors.py assets/coffee.jpg"""

import sys

import kornia.geometry as geometry
import numpy as np
import torch
from PIL import Image

import s3match


def main(path: str) -> None:
    a = torch.tensor(np.asarray(Image.open(path).convert("RGB"))).permute(2, 0, 1)[None] / 255  # (1, 3, H, W)
    height, width = a.shape[2:]
    truth = geometry.get_rotation_matrix2d(
        torch.tensor([[width / 2, height / 2]]), torch.tensor([10.0]), torch.ones(1, 2)
    )
    b = geometry.warp_affine(a, truth, (height, width))

    matches = s3match.match(a, b)

    # kornia also centres the first pixel on (0, 0), so the points need only a batch axis.
    points_a, points_b, scores = (
        torch.from_numpy(x)[None] for x in (matches.points_a, matches.points_b, matches.scores)
    )
    b_to_a = geometry.find_homography_dlt_iterated(points_b, points_a, scores)
    restored = geometry.warp_perspective(b, b_to_a, (height, width))
    print(f"matches: {len(matches)}")
    print(f"median difference in grey levels: {255 * (restored - a).abs().median():.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
