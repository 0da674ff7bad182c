"""The motion between two photos of one camera: python examples/relative_pose.py assets/a.jpg assets/b.jpg 994.978

The last argument is the focal length in px. The principal point is taken to be the image's centre.
"""

import sys

import numpy as np
from scipy.spatial.transform import Rotation

import s3match


def intrinsics(focal: float, width: int, height: int) -> np.ndarray:
    return np.array([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])


def main(path_a: str, path_b: str, focal: str) -> None:
    matcher = s3match.Matcher()
    a, b = matcher.extract(path_a), matcher.extract(path_b)
    pose = matcher.match(a, b).relative_pose(intrinsics(float(focal), *a.size), intrinsics(float(focal), *b.size))
    if pose is None:
        sys.exit("the photos show no common view, or were taken from one place")
    print(f"inliers: {pose.inliers.sum()}")
    print(f"turn in degrees: {np.degrees(Rotation.from_matrix(pose.rotation).magnitude()):.2f}")
    print("direction from a to b (right, down, forward):", *(-pose.rotation.T @ pose.translation).round(3))


if __name__ == "__main__":
    main(*sys.argv[1:])
