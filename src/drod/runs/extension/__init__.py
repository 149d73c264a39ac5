"""Going on from a finished run with new images: the new run's settings and data."""
