"""A client of a real fleet: the simulator's step loop, with its images and its state on its own disk."""
