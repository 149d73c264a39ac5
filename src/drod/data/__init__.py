"""From a source of labelled images to each client's share of each task. NumPy only."""

import lazy_loader

# Names are imported on first use, so that decoding a photo does not wait for the readers of every format.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
