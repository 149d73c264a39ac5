"""Writes some tiers of a version as ONNX files, in this process or as a program."""

import json
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from drod._utils.display import Display
from drod._utils.files import is_system_fault
from drod._utils.processes import same_import_path
from drod.deploy.tier_export import export_tier
from drod.fleet.processes import LoggedProcess
from drod.runs.model import load_backbones

_BAD_MODEL = 65  # EX_DATAERR


def export_here(run: Path, out: Path, tiers: Iterable[int]) -> None:
    """Each as `out/TIER.onnx`. The folder `run` is named for its version."""
    for tier in tiers:
        export_tier(
            run, out / f"{tier}.onnx", tier, "onnx", False, None, "", Display(), {"version": run.name}
        )


def export_in_child(run: Path, out: Path, tiers: Iterable[int], plugins: Iterable[str] = ()) -> None:
    """PyTorch's exporter keeps about a megabyte of each export, which a server would pile up for months."""
    command = [
        sys.executable,
        "-P",
        "-m",
        __name__,
        str(run),
        str(out),
        json.dumps([*plugins]),
        *map(str, tiers),
    ]
    with LoggedProcess("The export to ONNX", command, run / "export.log", same_import_path()) as child:
        if status := child.process.wait():
            raise child.failure() from (None if status == _BAD_MODEL else ChildProcessError(status))


if __name__ == "__main__":
    try:
        load_backbones(json.loads(sys.argv[3]))
        export_here(Path(sys.argv[1]), Path(sys.argv[2]), map(int, sys.argv[4:]))
    except Exception as error:
        traceback.print_exc()
        sys.exit(1 if is_system_fault(error) else _BAD_MODEL)
