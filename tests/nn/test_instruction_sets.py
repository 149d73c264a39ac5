"""`make test-rounding` holds the libraries to older instructions. A library ignores a misspelt variable."""

import os
import subprocess
import sys

import numba
import pytest
import torch

HELD_TO = os.environ.get("ATEN_CPU_CAPABILITY")

pytestmark = pytest.mark.skipif(
    HELD_TO not in ("avx2", "default") or "NUMBA_CPU_NAME" not in os.environ,
    reason="only under `make test-rounding`",
)


def test_pytorch_is_held():
    assert torch.backends.cpu.get_cpu_capability() == HELD_TO.upper()


def test_onednn_is_held():
    program = "import torch; torch.conv2d(torch.ones(8, 16, 64, 64), torch.ones(16, 16, 3, 3))"
    log = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"ONEDNN_VERBOSE": "1"}, text=True
    )
    assert {"avx2": "isa:Intel AVX2\n", "default": "isa:Intel SSE4.1\n"}[HELD_TO] in log


def test_numba_is_held():
    @numba.njit("float32(float32, float32)", fastmath={"contract"})
    def square_and_add(x, y):
        return x * x + y

    @numba.njit("void(float32[::1])")
    def double(values):
        for index in range(len(values)):
            values[index] *= 2

    [scalar], [vector] = (function.inspect_asm().values() for function in (square_and_add, double))
    assert ("vfmadd" in scalar) == ("%ymm" in vector) == (HELD_TO == "avx2")
    assert "%zmm" not in vector
