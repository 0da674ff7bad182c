"""The published methods that s3match is compared with. Their weights are used for nothing else."""

from typing import NamedTuple

import cv2
import kornia.feature
import numpy as np
import torch

from eval.results import Matches
from eval.views import size_of
from s3match.devices import resolve_device

KEYPOINTS = 2048
SIFT_CONTRAST = 0.01
SIFT_RATIO = 0.9


class PeerFeatures(NamedTuple):
    keypoints: np.ndarray  # (N, 2)
    descriptors: np.ndarray  # (N, D), unit length
    size: np.ndarray  # width, height


class Peer:
    """`sift`, `xfeat` or `aliked` features, matched by mutual nearest neighbours or, after a `+`, by LightGlue."""

    def __init__(self, name: str, device_name: str | None) -> None:
        features, _, glue = name.partition("+")
        self.features, self.device = features, (device := resolve_device(device_name))
        self.glue = kornia.feature.LightGlue(features).eval().to(device) if glue else None
        if features == "sift":
            self.sift = cv2.SIFT.create(KEYPOINTS, contrastThreshold=SIFT_CONTRAST, enable_precise_upscale=True)
        elif features == "xfeat":
            self.xfeat = kornia.feature.XFeat.from_pretrained(top_k=KEYPOINTS).to(device)
        else:
            self.aliked = kornia.feature.ALIKED.from_pretrained("aliked-n16", KEYPOINTS, 0.0, device=device)

    def extract(self, image: np.ndarray) -> PeerFeatures:
        keypoints, descriptors = self._root_sift(image) if self.features == "sift" else self._learned(image)
        return PeerFeatures(keypoints, descriptors, np.array(size_of(image)))

    @torch.inference_mode()
    def match(self, a: PeerFeatures, b: PeerFeatures) -> Matches:
        if min(len(a.keypoints), len(b.keypoints)) < 2:
            return Matches(np.zeros((0, 2)), np.zeros((0, 2)), np.zeros(0), "none")
        if self.glue is None:
            descriptors_a, descriptors_b = (torch.as_tensor(side.descriptors, device=self.device) for side in (a, b))
            indices, scores = mutual_nearest(
                descriptors_a, descriptors_b, SIFT_RATIO if self.features == "sift" else None
            )
        else:
            found = self.glue({"image0": self._glue_input(a), "image1": self._glue_input(b)})
            indices, scores = found["matches"][0], found["scores"][0]
        index_a, index_b = indices.cpu().numpy().T
        solver = "nearest" if self.glue is None else "lightglue"
        return Matches(a.keypoints[index_a], b.keypoints[index_b], scores.cpu().numpy(), solver)

    def match_images(self, a: np.ndarray, b: np.ndarray) -> Matches:
        return self.match(self.extract(a), self.extract(b))

    def _root_sift(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found, descriptors = self.sift.detectAndCompute(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), None)
        if not found:
            return np.zeros((0, 2), np.float32), np.zeros((0, 128), np.float32)
        roots = np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True).clip(1e-9))
        return np.asarray(cv2.KeyPoint.convert(found)), roots

    @torch.inference_mode()
    def _learned(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        batch = torch.as_tensor(image, device=self.device).permute(2, 0, 1)[None] / 255
        found = self.xfeat.detectAndCompute(batch)[0] if self.features == "xfeat" else vars(self.aliked(batch)[0])
        return found["keypoints"].cpu().numpy(), found["descriptors"].cpu().numpy()

    def _glue_input(self, features: PeerFeatures) -> dict[str, torch.Tensor]:
        arrays = {"keypoints": features.keypoints, "descriptors": features.descriptors, "image_size": features.size}
        return {name: torch.as_tensor(array, device=self.device)[None] for name, array in arrays.items()}


def mutual_nearest(a: torch.Tensor, b: torch.Tensor, ratio: float | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices (K, 2) and cosines (K,) of unit descriptors that choose each other, and pass Lowe's ratio test."""
    cosines = a @ b.T
    best, partner = cosines.max(dim=1)
    own = torch.arange(len(a), device=a.device)
    keep = cosines.max(dim=0).indices[partner] == own
    if ratio is not None:
        keep &= 1 - best < ratio**2 * (1 - cosines.topk(2, dim=1).values[:, 1])
    return torch.stack([own, partner], dim=1)[keep], best[keep]
