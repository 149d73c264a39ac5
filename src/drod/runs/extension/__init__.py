"""Going on from a finished run with new images: its settings, its data, and its state with a larger head."""
