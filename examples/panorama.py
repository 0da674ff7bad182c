"""Join two overlapping photos with OpenCV: python examples/panorama.py A B panorama.jpg"""

import sys

import cv2
import numpy as np

import s3match


def outline(image: np.ndarray) -> np.ndarray:
    right, bottom = image.shape[1] - 1, image.shape[0] - 1
    return np.array([[0, 0], [right, 0], [right, bottom], [0, bottom]], float)


def main(path_a: str, path_b: str, out: str) -> None:
    model = s3match.match(path_a, path_b).homography()
    if model is None:
        sys.exit("the photos show no common view")
    a, b = cv2.imread(path_a), cv2.imread(path_b)  # upright, as s3match's coordinates are
    corners = np.vstack([cv2.perspectiveTransform(outline(a)[None], model.matrix)[0], outline(b)])
    corners = corners.clip(-2 * max(b.shape), 3 * max(b.shape)).round()  # a wide turn sends corners to infinity
    (left, top), size = corners.min(0), (np.ptp(corners, axis=0) + 1).astype(int)
    b_to_canvas = np.array([[1, 0, -left], [0, 1, -top], [0, 0, 1]])

    images, weights = [], []
    for image, to_canvas in (a, b_to_canvas @ model.matrix), (b, b_to_canvas):
        # Each photo fades towards its border, which hides the seam.
        fade = cv2.distanceTransform(np.pad(np.ones(image.shape[:2], np.uint8), 1), cv2.DIST_C, 3)[1:-1, 1:-1]
        images.append(cv2.warpPerspective(image, to_canvas, size, borderMode=cv2.BORDER_REPLICATE))
        weights.append(cv2.warpPerspective(fade, to_canvas, size))
    cv2.imwrite(out, cv2.blendLinear(*images, *weights))
    print(f"wrote {out}, from {model.inliers.sum()} matches")


if __name__ == "__main__":
    main(*sys.argv[1:])
