"""Describes the installed drod's public interface as plain data, to record or to compare."""

import dataclasses
import inspect
import json
import pkgutil
import re
from collections.abc import Mapping

import numpy as np
import torch
from compatibility.support import PLUGINS, command, tiny_run, write_images
from PIL import Image

import drod
import drod.fleet
import drod.methods

HANDED = {}
"""Where `plugins/probe.py` leaves its hooks' arguments."""


def command_line(name):
    """A command's arguments, then its flags as `--switch`, `--flag=`, `--flag=DEFAULT` or `--flag=!`.

    The last is a required flag, and an optional argument is in brackets.
    """
    text = command(*name.split()[1:], "--help")
    usage = re.search(r"\[OPTIONS\](.*)", text)[1]
    words = usage.split()
    for entry in re.split(r"\n(?=  -)", text.partition("\nOptions:")[2].partition("\n\n")[0])[1:]:
        spelling = entry.strip().split("  ")[0].split("\n")[0]
        default = re.search(r"\[default:\s+([^];]+)", entry)
        value = default[1] if default else "!" if "required]" in entry else ""
        takes_value = not spelling.split()[-1].startswith("-")
        words += [f"{flag}={value}" if takes_value else flag for flag in re.findall(r"--[\w-]+", spelling)]
    return words


def flat(table, prefix=""):
    result = {}
    for key, value in table.items():
        result |= (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {prefix + key: value}
        )
    return result


def settings_of(preset, overrides=None):
    return flat(drod.load_settings(preset, overrides).model_dump(mode="json"))


def options_of(key, name, folder):
    """A method's options as a fleet's config.toml spells them out, which takes no training."""
    drod.fleet.init(folder, "demo", overrides={key: name, "fleet.clients": [3, 0, 0]})
    return drod.load_settings(folder / "server" / "config.toml").options.get(name, {})


def signature(function):
    """The parameters as source text, without annotations. `...` stands for a default that is no literal."""

    def bare(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, str | int | float | tuple | None):
            default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = [bare(parameter) for parameter in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def parameters(text):
    return list(inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters.values())


def breaks(old, new):
    """How calls that suit the signature `old` could fail, or mean something else, under `new`."""
    before, after = parameters(old), parameters(new)
    by_name, faults = {parameter.name: parameter for parameter in after}, []
    for position, was in enumerate(before):
        if (now := by_name.pop(was.name, None)) is None:
            faults.append(f"{was.name} is gone")
        elif was.default is not was.empty and now.default != was.default:
            faults.append(f"{was.name} has another default")
        elif now.kind not in (was.kind, was.POSITIONAL_OR_KEYWORD) or (
            was.kind is not was.KEYWORD_ONLY and after.index(now) != position
        ):
            faults.append(f"{was.name} has moved")
    starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    added = [now for now in by_name.values() if now.default is now.empty and now.kind not in starred]
    return faults + [f"{now.name} is new and required" for now in added]


def resolve(name):
    """`drod.methods.Scheme.loss` as the object."""
    module, rest = re.fullmatch(r"(drod(?:\.methods|\.fleet)?)\.(.+)", name).groups()
    return pkgutil.resolve_name(f"{module}:{rest}")


def fields_of(kind):
    return (
        [field.name for field in dataclasses.fields(kind)]
        if dataclasses.is_dataclass(kind)
        else [*kind.model_fields]
    )


def json_fields(value, path=""):
    """Every field with its JSON type, as `tiers[].macs: number`."""
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in json_fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {field for item in value for field in json_fields(item, f"{path}[]")}
    kind = {bool: "boolean", int: "number", float: "number", str: "text"}.get(type(value), "null")
    return {f"{path.lstrip('.')}: {kind}"}


def json_outputs(folder):
    """What the commands print, and what they store."""
    run, plugins = folder / "json", f"plugins=[{json.dumps(str(PLUGINS / 'server_momentum.py'))}]"
    tiny_run(run, {"plugins": [PLUGINS / "server_momentum.py"], "method.server": "fedavgm"})
    Image.new("RGB", (8, 8)).save(folder / "black.png")
    more = write_images(folder / "more.npz", "de")
    command("extend", run, "--data", more, "--out", folder / "extended", "--set", plugins)
    texts = {
        "plan": command("plan", "demo", "--set", "model.width=4", "--json"),
        "inspect": command("inspect", more, "--json"),
        "predict": command("predict", run, folder / "black.png", "--json"),
        "evaluate": command("evaluate", run, "--data", more, "--json"),
        "export": command("export", run, "--out", folder / "tier.pt2", "--tier", 1, "--json"),
        "results": (folder / "extended" / "results.json").read_text("utf-8"),
        "rounds": (run / "rounds.jsonl").read_text("utf-8").splitlines()[-1],
    }
    outputs = {name: json.loads(text) for name, text in texts.items()}
    # The settings are pinned apart, and the rest of these keys follow the machine.
    results = outputs["results"]
    results["config"] = {"seed": results["config"]["seed"]}
    results["versions"] = {"drod": results["versions"]["drod"]}
    results["warnings"].append("")
    for key in ("hardware", "plugin_digests"):
        results[key] = {"*": next(iter(results[key].values()))}
    return {name: sorted(json_fields(output)) for name, output in outputs.items()}


def run_probe(out):
    """Run `plugins/probe.py`, and return what its hooks were handed in the second task."""
    names = {"method.geometry": "probe_geometry", "method.scheme": "probe_scheme"}
    names |= {"method.server": "probe_server", "continual.method": "probe_continual"}
    names |= {"method.client": "probe_client"}
    HANDED.clear()
    tiny_run(out, names | {"plugins": [PLUGINS / "probe.py"], "train.prior_correction": True})
    return dict(HANDED)


def describe(value):
    """A short text that any processor agrees on. Of a tensor of floats, it has only the size."""
    if isinstance(value, torch.Tensor | np.ndarray):
        kind = f"{type(value).__name__} {str(value.dtype).removeprefix('torch.')}"
        return f"{kind} of {tuple(value.shape)}" if "float" in kind else f"{kind} {value.tolist()}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {describe(item)}" for key, item in sorted(value.items())) + "}"
    if isinstance(value, list | tuple):
        return "(" + ", ".join(map(describe, value)) + ")"
    if isinstance(value, float):
        return f"{value:.4g}"
    assert isinstance(value, str | int | slice | None), f"cannot describe {value!r}"
    return str(value)


def reach(expression, handed):
    names = {"np": np, "torch": torch, "replace": dataclasses.replace, "methods": drod.methods}
    return describe(eval(expression, names | handed))
