"""From a folder of photos to COLMAP: photos → features → pairs → tracks → database → models. See `pipeline`."""
