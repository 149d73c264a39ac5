"""Runs a grid of settings and seeds, on one machine, on a share of an array job, or on a Ray cluster."""

from drod.studies.sweep.grid import GRIDS
from drod.studies.sweep.runner import SweepOutcome, sweep
