"""Why a photo is in no model, or why there is no model at all."""

from collections.abc import Collection, Mapping
from pathlib import Path

from s3match.sfm.database import Geometries
from s3match.sfm.jobs import MIN_INLIERS
from s3match.sfm.parallax import flat_share
from s3match.sfm.tracks import Link, Pair, Scene


def why_left_out(scene: Scene, links: Mapping[Pair, Link], placed: Collection[int]) -> dict[str, str]:
    """The reason for each photo whose index is not in `placed`, by name."""
    partners: dict[int, dict[int, Link]] = {index: {} for index in range(len(scene.photos)) if index not in placed}
    for pair, link in links.items():
        for own, other in pair, pair[::-1]:
            partners.get(own, {})[other] = link
    return {scene.photos[own].name: _reason(scene, own, tried, placed) for own, tried in partners.items()}


def _reason(scene: Scene, own: int, tried: Mapping[int, Link], placed: Collection[int]) -> str:
    if (count := len(scene.keypoints[own])) < MIN_INLIERS:
        return f"it has only {count} keypoints: it is blank, tiny or masked"
    if not tried:
        return "no pair names it"
    best = max(tried, key=lambda other: (len(tried[other]), tried[other].found))
    name, link = scene.photos[best].name, tried[best]
    if not link.found:
        return f"it shares no view with any of the {len(tried)} photos it was compared with"
    if not len(link):
        return f"too few of its matches fit one geometry; it has at most {link.found}, with {name}"
    if not any(len(tried[other]) for other in tried if other in placed):
        return f"it overlaps only photos that are in no model, such as {name} ({len(link)} matches)"
    return f"it matches {name} ({len(link)} matches), but sees too few of the model's points to be placed"


def require_overlap(scene: Scene, links: Mapping[Pair, Link], folder: Path) -> None:
    if not scene.matches:
        blank = sum(len(keypoints) < MIN_INLIERS for keypoints in scene.keypoints)
        raise ValueError(
            f"the {len(scene.photos)} photos in {folder} do not overlap: none of {len(links)} pairs shows a common view"
            + f", and {blank} photos are blank, tiny or masked" * bool(blank)
        )


def why_no_model(geometries: Geometries, scene: Scene) -> str:
    if flat_share(geometries) == 1:
        return "the photos overlap but show no parallax: they were taken from one spot, or show only a plane"
    most = max(map(len, scene.matches.values()))
    return f"the photos overlap too little, or were taken too close together: the best pair has {most} matches"
