"""Federated continual learning on unequal devices, with nested sub-models of one network.

The public interface is the names in `__init__.pyi`, `drod.methods` and `drod.fleet`. All else may change.
"""

import lazy_loader

# Names are imported on first use, so that `drod --help` does not wait for PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
