"""The peak memory of real clients, beside `plan`'s: `python -m benchmarks.memory PRESET PHOTOS [options]`.

A server runs two tasks with one client in each tier. Each client has all of PHOTOS, and an empty cache.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import drod
from drod import fleet
from drod.cli.terminal import print_table
from drod.fleet.folders.address import free_address
from drod.settings.keys import parse_assignments

# A child's peak starts from its parent's, so a small process stands between.
_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("photos")
    parser.add_argument("--tiers", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--drod", help="The clients' drod command, such as that of the install for devices.")
    given = parser.parse_args()
    own = [sys.executable, "-m", "drod"]
    overrides = {"data.tasks": 2, "fleet.roster": {f"tier{tier}": tier for tier in given.tiers}}
    overrides |= ({} if given.preset == "frozen" else {"train.rounds": 1}) | parse_assignments(given.set)
    overrides["privacy.secure_aggregation"] = False
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "fleet")
        folders = fleet.init(
            root, given.preset, address=str(free_address()), data=given.photos, overrides=overrides
        )
        with subprocess.Popen([*own, "fleet", "server", root, "--quorum", "1"], stdout=sys.stderr):
            clients = []
            for name, folder in folders.items():
                command = [*([given.drod] if given.drod else own), "fleet", "client", folder]
                environment = os.environ | {"DROD_CACHE": str(Path(scratch, name))}
                clients.append(
                    subprocess.Popen(
                        [sys.executable, "-c", _PEAK, *command, "--data", given.photos],
                        stdout=subprocess.PIPE,
                        env=environment | ({"PYTHONPATH": ""} if given.drod else {}),
                    )
                )
            peaks = [int(client.communicate()[0].split()[-1]) for client in clients]
        plans = drod.plan(root / "server" / "config.toml", data=given.photos)
    rows = []
    for tier, peak in zip(sorted(given.tiers), peaks, strict=True):
        planned = plans[tier].process_bytes
        rows.append([str(tier), f"{peak / 1e6:.0f}", f"{planned / 1e6:.0f}", f"{planned / peak - 1:+.0%}"])
    print_table(["Tier", "Measured MB", "Planned MB", "Off"], rows)


if __name__ == "__main__":
    main()
