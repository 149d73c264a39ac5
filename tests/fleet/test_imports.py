"""A client that does not train must be able to run on a device without PyTorch."""

import subprocess
import sys

LIGHT = [
    "drod.cli.fleet",
    "drod.edits",
    "drod.fleet.client_app.erasure",
    "drod.frozen.revision",
    "drod.runs.revision",
    "drod.fleet",
    "drod.fleet.client_app.app",
    "drod.runs.client_data",
    "drod.frozen.photos",
    "drod.fleet.client_app.secure",
    "drod.fleet.client_app.start",
    "drod.fleet.client_app.watcher",
    "drod.frozen.stores",
    "drod.fleet.flower.client_end",
    "drod.fleet.folders.writing",
    "drod.fleet.server_app.dispatcher",
    "drod.fleet.wire",
    "drod.runs.held_out",
]


def test_messages_folders_and_the_client_app_import_without_pytorch():
    program = f"import sys; sys.modules['torch'] = None; import {', '.join(LIGHT)}"
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert imported.returncode == 0, imported.stderr
