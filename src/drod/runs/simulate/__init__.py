"""A whole fleet in one process."""

from drod.runs.simulate.run import simulate

__all__ = ["simulate"]
