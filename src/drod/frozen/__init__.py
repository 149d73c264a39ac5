"""The learner on frozen encoders: clients send sums of features, and the server solves a linear head.

Its names are those of `runs.learner.Learner`. Nothing here imports PyTorch, except `from_timm` while it
converts a name. A client needs only NumPy and ONNX Runtime.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

KEEPS_SUMS = True
