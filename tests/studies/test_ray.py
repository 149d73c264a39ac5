"""A sweep on a real Ray cluster of two nodes.

Ray probes the metadata addresses of cloud providers as it starts. So the cluster lives in a network
namespace with nothing but loopback, and in a process namespace, which takes all of Ray with it when it ends.
"""

import importlib.util
import os
import secrets
import shutil
import subprocess
import sys
import tempfile

import pytest
from studies.tiny import write_grid, write_plugin

import drod
from drod.studies.manifest import failure_file, read_manifest

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]

# The head has no cores, so every cell runs on the second node, from which the user's folder is hidden.
SCRIPT = """
set -eu
ip link set lo up
[ "$(ip -o link | grep -v 'state DOWN' | cut -d: -f2)" = " lo" ]
START="$PYTHON -m ray.scripts.scripts start --node-ip-address 127.0.0.1 --disable-usage-stats"
START="$START --object-store-memory 100000000"
cd /
$START --head --port 6379 --num-cpus 0 --include-dashboard false --temp-dir "$RAY_FOLDER"
JOIN="$START --address 127.0.0.1:6379 --num-cpus 1"
unshare --mount sh -c 'mount -t tmpfs none "$HOME_FOLDER" && $0' "$JOIN"
cd "$HOME_FOLDER"
for port in 6378 6379; do
    "$PYTHON" -m drod sweep grid.toml --out out --ray 127.0.0.1:$port || echo "status $? at $port"
done
RAY_AUTH_TOKEN=wrong "$PYTHON" -m drod sweep grid.toml --out other --ray 127.0.0.1:6379 || true
"""


@pytest.mark.slow
def test_cells_run_on_another_node_are_retried_and_come_back(tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs the extra `ray`")
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs Linux namespaces")
    home = tmp_path / "home"
    home.mkdir()
    plugin = write_plugin(home / "code", "beside_on_ray")
    arms = {
        "fine": {},
        "once": {"options.moody": {"mood": "die once", "calm": str(tmp_path / "calm")}},
        "always": {"options.moody": {"mood": "die", "log": str(tmp_path / "log")}},
        "raises": {"options.moody.mood": "raise"},
    }
    write_grid(home / "grid.toml", {"plugins": [str(plugin)], "method.server": "moody"}, arms=arms)

    with tempfile.TemporaryDirectory() as short_enough_for_sockets:
        environment = os.environ | {
            "PYTHON": sys.executable,
            "HOME_FOLDER": str(home),
            "RAY_FOLDER": short_enough_for_sockets,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        ran = subprocess.run(
            [*ISOLATED, "sh", "-c", SCRIPT], env=environment, capture_output=True, text=True, timeout=900
        )
    assert "status 1 at 6379" in ran.stdout, ran.stdout + ran.stderr
    assert "status 2 at 6378" in ran.stdout
    assert "wants its token" in ran.stderr
    assert "No Ray cluster answers at 127.0.0.1:6378" in ran.stderr

    cells = {
        cell.arm: home / "out" / cell.folder for cell in read_manifest(*home.glob("out/*.sweep.json")).cells
    }
    assert {path.parent for path in home.glob("out/*/results.json")} == {cells["fine"], cells["once"]}
    assert "ZeroDivisionError: on purpose" in failure_file(cells["raises"]).read_text()
    assert "WorkerCrashedError" in failure_file(cells["always"]).read_text()
    assert len(set((tmp_path / "log").read_text().split())) == 4

    drod.run(cells["fine"] / "config.toml", out=tmp_path / "here")
    weights = {
        (folder / "model.safetensors").read_bytes()
        for folder in (tmp_path / "here", cells["fine"], cells["once"])
    }
    assert len(weights) == 1
