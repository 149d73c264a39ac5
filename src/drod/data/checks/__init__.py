"""Checks of decoded images, for whatever would spoil training or flatter a score."""
