"""Writes `released/` from the drod that is installed: `python -m compatibility.record PART`, in `tests/`.

The files there came from the first release, 0.1.0. Run this with that release to pin more of it. Recording
from later code changes the promise, so do that only for numbers that a change sets out to alter.
"""

import dataclasses
import inspect
import sys
import tempfile
from pathlib import Path

import pydantic
import tomli_w
from compatibility import surface
from compatibility.support import RELEASED, released

import drod

COMMANDS = ["", "run", "plan", "extend", "evaluate", "predict", "export", "sweep", "report", "fleet"]
COMMANDS += [f"fleet {name}" for name in ("init", "add", "revoke", "server", "client", "local")]
METHODS = {
    "method.geometry": "drod width shortcut depth",
    "method.scheme": "fjord fedavg heterofl fedrolex fiarse scalefl",
    "method.server": "mean orthogonal",
    "continual.method": "er derpp bic ewc er_ace lwf finetune joint",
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


def python_names():
    signatures, fields, constants = {}, {}, {}
    for module in (drod, drod.methods, drod.fleet):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                signatures[path] = surface.signature(value)
                continue
            is_model = issubclass(value, pydantic.BaseModel)
            fields[path] = surface.fields_of(value) if is_model or dataclasses.is_dataclass(value) else []
            if module is drod.methods and not is_model:
                signatures[path] = surface.signature(value)
            for member, item in vars(value).items():
                if member.startswith(("_", "model_")) or member in fields[path]:
                    continue
                if inspect.isfunction(item):
                    signatures[f"{path}.{member}"] = surface.signature(item)
                elif isinstance(item, str | int):
                    constants[f"{path}.{member}"] = item
    return {"signatures": signatures, "fields": fields, "class_variables": constants}


def record_surface(folder):
    """The keys of `reached` are written by hand, and only their values are recorded."""
    defaults, handed = surface.settings_of("paper"), surface.run_probe(folder / "run")
    presets = {name: surface.settings_of(name) for name in ("demo", "laptop")}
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
        **python_names(),
        "reached": {key: surface.reach(key, handed) for key in released("surface")["reached"]},
    }
    write("surface", table)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        globals()[f"record_{sys.argv[1]}"](Path(scratch))
