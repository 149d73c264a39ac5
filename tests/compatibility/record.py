"""Writes `released/` from the drod that is installed: `python -m compatibility.record PART`, in `tests/`.

PART is surface, numerics, runs or fleets.

The surface came from `9c9e643`, and the rest from `048dc58`. Run this with that commit to pin more. Recording
from later code changes the promise, so do that only for numbers that a change sets out to alter,
and never for the stored folders.
"""

import shutil
import sys
import tempfile
import zipfile
from contextlib import chdir, suppress
from pathlib import Path

import tomli_w
from compatibility import numerics, stored, surface
from compatibility.support import RELEASED, StopAfter, released, tiny_run, write_images

import drod

COMMANDS = ["", "run", "plan", "extend", "evaluate", "predict", "export", "sweep", "report", "inspect"]
COMMANDS += ["fleet", *(f"fleet {name}" for name in ("init", "add", "revoke", "server", "client", "local"))]
COMMANDS += [f"fleet {name}" for name in ("status", "rollback", "retry", "remove", "discard")]
METHODS = {
    "method.geometry": "drod width shortcut depth",
    "method.scheme": "fjord fedavg heterofl fedrolex fiarse scalefl",
    "method.client": "plain fedprox scaffold",
    "method.server": "mean orthogonal",
    "continual.method": "er derpp bic ewc er_ace lwf icarl feature_distill finetune joint",
}


def write(name, table):
    """As TOML, with each list on one line."""

    def text(value):
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, dict):
            return "{" + ", ".join(map(pair, value.items())) + "}"
        return tomli_w.dumps({"v": value})[4:-1]

    def pair(item):
        return tomli_w.dumps({item[0]: 0})[:-2] + text(item[1])

    sections = ("\n".join([f"[{title}]", *map(pair, rows.items())]) for title, rows in table.items())
    (RELEASED / f"{name}.toml").write_text("\n\n".join(sections) + "\n", "utf-8")


def record_surface(folder):
    """The Python names and the keys of `reached` are listed by hand, as the user docs show them."""
    pinned = released("surface")
    defaults, handed = surface.settings_of("paper"), surface.run_probe(folder / "run")
    presets = {name: surface.settings_of(name) for name in ("demo", "laptop", "frozen")}
    presets["plus"] = surface.settings_of("paper", {"method.recipe": "plus"})
    commands = [f"drod {name}".strip() for name in COMMANDS]
    table = {
        "commands": {name: " ".join(surface.command_line(name)) for name in commands},
        "defaults": defaults,
        "presets": {
            name: {key: value for key, value in settings.items() if value != defaults[key]}
            for name, settings in presets.items()
        },
        "options": {
            f"{key}={name}": surface.options_of(key, name, folder / name)
            for key, names in METHODS.items()
            for name in names.split()
        },
        "json": surface.json_outputs(folder),
        "signatures": {name: surface.signature(surface.resolve(name)) for name in pinned["signatures"]},
        "fields": pinned["fields"],
        "class_variables": {name: surface.resolve(name) for name in pinned["class_variables"]},
        "reached": {key: surface.reach(key, handed) for key in pinned["reached"]},
    }
    write("surface", table)


def rounded(numbers):
    return [round(number, 5) for number in numbers]


def record_numerics(folder):
    sketches = {}
    for name, overrides in numerics.FIRST_STEPS.items():
        tiny_run(folder / name, overrides)
        sketches[name] = rounded(numerics.sketch(folder / name))
    held_out = {name: numerics.held_out_digits(folder / name, name) for name in numerics.HELD_OUT}
    write("numerics", {"first_steps": sketches, "held_out": held_out})


def pack(name, *paths):
    """Without locks, logs, keys, or the secret and the paths that a server keeps while it is running."""
    with zipfile.ZipFile(RELEASED / f"{name}.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        for path in map(Path, paths):
            for file in [path] if path.is_file() else sorted(path.rglob("[!.]*")):
                if (
                    file.is_file()
                    and file.suffix not in (".key", ".crt", ".log")
                    and "running" not in file.parts
                ):
                    archive.writestr(zipfile.ZipInfo(file.as_posix()), file.read_bytes(), archive.compression)


def record_runs(folder):
    data, more, ends = write_images("images.npz"), write_images("more.npz", "de"), {}
    for name, overrides in stored.STOPPED.items():
        with suppress(KeyboardInterrupt):
            drod.run("demo", data=data, out=name, overrides=stored.SMALL | overrides, display=StopAfter(3))

    grid = {"base": "demo", "seeds": [0, 1], "settings": stored.SMALL | {"data.source": data}}
    Path("grid.toml").write_text(tomli_w.dumps(grid), "utf-8")
    finished, stopped = sorted(drod.sweep("grid.toml", out="sweep").finished)
    settings = drod.load_settings(stopped / "config.toml")
    ends["cell"] = rounded(numerics.sketch(stopped))
    shutil.rmtree(stopped)
    with suppress(KeyboardInterrupt):
        drod.run(settings, out=stopped, display=StopAfter(3))
    with suppress(KeyboardInterrupt):
        drod.extend(finished, data=more, out="extension", display=StopAfter(1))
    pack("runs", data, more, "grid.toml", "sweep", "extension", *stored.STOPPED)

    for name in (*stored.STOPPED, "extension"):
        drod.run(f"{name}/config.toml", out=name)
        ends[name] = rounded(numerics.sketch(Path(name)))
    cells = {"finished": finished.as_posix(), "stopped": stopped.as_posix()}
    write("runs", {"ends": ends, "cells": cells})


def record_fleets(folder):
    """Needs Caddy."""
    data, fleet, losses = [write_images("images.npz")], Path("stopped"), {}
    for name, first, later in (("hall", "abcd", "de"), ("shed", "dcba", "ef")):
        data += [write_images(f"first-{name}.npz", first), write_images(f"later-{name}.npz", later)]
    with suppress(KeyboardInterrupt):
        drod.fleet.local("demo", data=data[0], out="local", overrides=stored.SMALL, display=StopAfter(3))
    overrides = {key: value for key, value in stored.SMALL.items() if key != "fleet.clients"}
    drod.fleet.init(fleet, "demo", address=stored.free_address(), clients=stored.ROSTER, overrides=overrides)
    with stored.clients_running(fleet, "first"), suppress(KeyboardInterrupt):
        drod.fleet.server(fleet / "server", quorum=1, display=StopAfter(3))
    finished = shutil.copytree(fleet, Path("finished"))
    stored.serve(finished, "first")
    pack("fleets", *data, "local", fleet, finished)

    drod.fleet.local("local/config.toml", out="local")
    stored.serve(finished, "later", extend=finished / "server" / "run", out="extended")
    for name, run in {"local": "local", "server": "finished/server/run", "extended": "extended"}.items():
        losses[name] = rounded(numerics.losses(Path(run)))
    write("fleets", {"losses": losses})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        globals()[f"record_{sys.argv[1]}"](Path(scratch))
