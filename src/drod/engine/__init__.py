"""How the arithmetic is done: on which device, in which precision and layout, and by how many threads."""

from drod.engine.kernels import Kernels, Norm
from drod.engine.runtime import Runtime, choose_runtime
from drod.engine.workers import Workers

__all__ = ["Kernels", "Norm", "Runtime", "Workers", "choose_runtime"]
