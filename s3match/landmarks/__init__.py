"""Matching given landmarks between different objects of one kind."""

from s3match.landmarks.matching import match_keypoints

__all__ = ["match_keypoints"]
