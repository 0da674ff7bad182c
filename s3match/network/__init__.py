"""The S³-Match network: pyramid, attention, keypoints and descriptors. No I/O and no losses."""
