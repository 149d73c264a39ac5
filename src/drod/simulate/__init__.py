"""A whole fleet in one process."""

from drod.simulate.run import simulate

__all__ = ["simulate"]
