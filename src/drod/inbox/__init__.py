"""The photos of a client under `--watch`: the folder that it follows, and its record of what it has sent."""
