"""Writes `released/frozen*.zip` and `released/service-*.zip`: `python -m compatibility.record_services`.

The files there came from `9c9e643`, with that commit's test helpers. Never record them from later code.
"""

import shutil
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import tiny
import toy_encoders as toy
from compatibility import services
from compatibility.record import pack

import drod.fleet


def write_photos(path, classes, seed):
    return toy.write_npz(path, toy.photos(classes, 15, seed), toy.photos(classes, 5, seed + 1))


def record_frozen():
    services.write_encoders()
    write_photos("first.npz", ["ant", "bee", "cat", "dog"], seed=0)
    write_photos("later.npz", ["dog", "elk"], seed=2)
    settings = {"fleet.clients": [1, 2], "data.image_size": 8, "data.tasks": 2}
    toy.run(services.ENCODERS, "first.npz", "run", settings)
    drod.extend("run", data="later.npz", out="extended")
    for report in Path().rglob("report.html"):
        report.write_text("")
    pack("frozen", "first.npz", "later.npz", "run", "extended/checkpoint/state.safetensors")


def record_stopped_frozen():
    """The run of `record_frozen` after its first task, with and without secure aggregation."""
    services.write_encoders()
    write_photos("first.npz", ["ant", "bee", "cat", "dog"], seed=0)
    for name, is_secure in (("plain", False), ("secure", True)):
        settings = {"fleet.clients": [3, 3], "data.image_size": 8, "data.tasks": 2}
        settings["privacy.secure_aggregation"] = is_secure
        with suppress(KeyboardInterrupt):
            toy.run(services.ENCODERS, "first.npz", name, settings, tiny.Notes(stop_after=1))
    pack("frozen-stopped", "plain", "secure")


def record_service(name):
    if name != "trained":
        services.write_encoders()
    if name == "epsilon":
        write_photos(services.PUBLIC_PHOTOS, services.CLASSES, seed=0)
    with services.new_fleet(name) as fleet:
        services.switch_on(fleet, name)
        for day, classes in enumerate((["ant", "bee"], ["bee", "cat"], ["cat", "dog"]), start=1):
            services.drop_day(fleet, day, classes)
            assert fleet.settle().version == day
        if name == "epsilon":
            shutil.copy(fleet.version() / "checkpoint" / "state.safetensors", "third-day.safetensors")
        drod.fleet.rollback(fleet.out)
        assert fleet.settle().version == 2

    Path("service/current").unlink()
    for report in Path().rglob("report.html"):
        report.write_text("")
    for file in (*Path().rglob("*.json"), *Path().rglob("*.toml")):
        file.write_text(file.read_text("utf-8").replace(f"{Path.cwd()}/", ""), "utf-8")
    pack(f"service-{name}", *sorted(Path().iterdir()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        record_frozen()
        record_stopped_frozen()
    for service in services.SETTINGS:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            record_service(service)
