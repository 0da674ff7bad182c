"""Graph matching. Nothing here knows about images."""

from s3match.graph.solver import solve

__all__ = ["solve"]
