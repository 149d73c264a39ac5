"""The sides, in pixels, of the square images that a model may take."""

SMALLEST_SIZE, LARGEST_SIZE = 4, 1024
