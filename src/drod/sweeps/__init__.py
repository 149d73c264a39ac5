"""Runs a grid of settings and seeds, on one machine, on a share of an array job, or on a Ray cluster."""

from drod.sweeps.grid import GRIDS
from drod.sweeps.running import SweepOutcome, sweep

__all__ = ["GRIDS", "SweepOutcome", "sweep"]
