"""The benchmarks are too slow to run here, but must keep up with the source."""

import importlib
import pkgutil

import pytest

import benchmarks
from benchmarks.overheads import PARTS


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_each_benchmark_imports(name):
    assert importlib.import_module(f"benchmarks.{name}")


@pytest.mark.parametrize("name", [name for names in PARTS.values() for name in names])
def test_the_functions_that_are_timed_by_name_exist(name):
    assert callable(pkgutil.resolve_name(f"drod.{name}"))
