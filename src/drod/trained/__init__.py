"""The learner that trains nested slices of one network by gradient descent: DROD and its baselines.

Its names are those of `runs.learner.Learner`. `rounds` is the server's work, and `local` a client's.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

KEEPS_SUMS = False
