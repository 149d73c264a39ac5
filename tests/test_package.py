import inspect
import pkgutil
import subprocess
import sys

import pytest

import drod.methods


def test_the_light_core_imports_nothing_heavy():
    code = "import sys, drod.cli, drod.data.load, drod.results.schema, drod.settings; print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    imported = set(printed.stdout.split())
    assert "drod.data" in imported
    assert not imported & {"torch", "matplotlib", "pyarrow", "numba"}


@pytest.mark.parametrize("package", [drod, drod.methods])
def test_no_public_name_is_a_submodule(package):
    # Importing a submodule would replace a lazy name that is spelled the same.
    assert package.__all__
    assert not {module.name for module in pkgutil.iter_modules(package.__path__)} & set(package.__all__)
    assert not [name for name in package.__all__ if inspect.ismodule(getattr(package, name))]
