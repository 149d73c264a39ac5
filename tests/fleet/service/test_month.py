"""A month under `--watch`, with real processes and Caltech's photos. It waits for conditions alone."""

import shutil
import time

import numpy as np
import onnxruntime
import psutil
import pytest
import toy_encoders as toy
from fleet.commands import until
from fleet.watched import stored_photos
from onnx import helper

import drod
from drod import fleet
from drod.fleet.folders.address import free_address
from drod.fleet.folders.reading import ClientFolder
from drod.fleet.service.record import ServiceFolder
from drod.inbox.scanner import read_photo
from drod.trained.state_store import StateStore

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("caddy")]

ROSTER = {"gate": 0, "dock": 1, "cart": 1}
SITES = list(ROSTER)
DAYS, FIRST_CLASSES, LATER_CLASSES, KEEP = 30, 16, 8, 3
KILLED_IN_UPDATE, KILLED_IDLE = {3: "server", 5: "its site"}, {7: "server", 8: "its site"}
WRONG_LABELS, CORRECTED, ROLLED_BACK, AWAY = 10, 14, 17, range(20, 27)
MOVED, RENAMED, FORGOTTEN, BACKED_UP, RESTORED = 15, 16, 28, 27, {29: "server", 30: "gate"}
MEASURED_FROM = 15


def edge_encoder(size, filters):
    """Random filters, pooled to 4×4: far weaker than a pretrained network, but it needs no download."""
    kernels = np.random.default_rng(size).normal(size=(filters, 3, 3, 3)).astype(np.float32)
    window = {"kernel_shape": [size // 4] * 2, "strides": [size // 4] * 2}
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["edges"], pads=[1] * 4),
        helper.make_node("Relu", ["edges"], ["strong"]),
        helper.make_node("AveragePool", ["strong"], ["pooled"], **window),
        helper.make_node("Sqrt", ["pooled"], ["even"]),
        helper.make_node("Flatten", ["even"], ["y"]),
    ]
    weights = {"w": kernels - kernels.mean(axis=(2, 3), keepdims=True)}
    return toy.graph(nodes, weights, ("N", 3, size, size), ("N", 16 * filters))


def settings_of(learner, folder):
    if learner == "frozen":
        encoders = [toy.save(edge_encoder(size, 24), folder / f"{size}.onnx") for size in (32, 16)]
        return "frozen", {"model.encoders": encoders, "data.image_size": 32, "model.penalty": 0.1}
    network = {"model.width": 8, "fleet.budgets": [1, 0.25], "data.image_size": 16, "data.crop_padding": 2}
    return "demo", network | {"method.recipe": "plus", "train.rounds": 4, "continual.buffer": 900}


def schedule(caltech):
    """Each day's photos, with the class that each is filed under."""
    names = sorted({path.parent.name for path in caltech.rglob("*.jpg")})[: FIRST_CLASSES + LATER_CLASSES]
    photos = {name: sorted(caltech.glob(f"**/{name}/*.jpg"))[:40] for name in names}
    first, days = names[:FIRST_CLASSES], {day: [] for day in range(1, DAYS + 1)}
    for place, name in enumerate(first):
        for index, path in enumerate(photos[name][:18]):
            days[1 + index % (WRONG_LABELS - 1)].append((path, name))
        days[WRONG_LABELS] += [(path, first[place - 1]) for path in photos[name][18:]]
    later = [(path, name) for name in names[FIRST_CLASSES:] for path in photos[name]]
    for index, photo in enumerate(later):
        days[WRONG_LABELS + 1 + index * (DAYS - WRONG_LABELS) // len(later)].append(photo)
    return days


def disk_bytes(folder):
    """Without the pieces of the last download, which are kept only if that was slow."""
    files = (path.stat() for path in folder.rglob("*") if path.is_file() and path.parent.name != "incoming")
    return sum({status.st_ino: status.st_size for status in files}.values())


class Month:
    def __init__(self, folder, learner, commands):
        preset, overrides = settings_of(learner, folder)
        self.root, self.out, self.commands, self.running = folder, folder / "service", commands, {}
        self.folders = fleet.init(
            folder / "fleet",
            preset,
            address=str(free_address()),
            clients=ROSTER,
            overrides=overrides | {"runtime.cores": 1, "privacy.secure_aggregation": False},
        )
        self.data = ClientFolder.find(self.folders["gate"]).settings({}).data
        self.dropped = {name: {} for name in SITES}
        """Each site's photos, by key."""
        self.labels = {}
        """The folder of each photo that was moved after it was learnt."""

        self.forced = []
        for name in ("server", *SITES):
            self.start(name)
        self.until(lambda: (self.out / "service.json").exists())

    def start(self, name):
        if name == "server":
            arguments = (
                "server",
                self.root / "fleet/server",
                "--out",
                self.out,
                "--min-photos=1",
                f"--keep={KEEP}",
            )
        else:
            (self.root / name).mkdir(exist_ok=True)
            arguments = ("client", self.folders[name], "--data", self.root / name)
        self.running[name] = self.commands.start("fleet", *arguments, "--watch")

    def kill(self, name):
        self.running.pop(name).kill()

    def folder_of(self, name):
        return self.folders.get(name, self.out)

    def back_up(self, name):
        self.kill(name)
        shutil.copytree(self.folder_of(name), self.root / f"copy of {name}", symlinks=True)
        self.start(name)

    def restore(self, name):
        self.kill(name)
        shutil.rmtree(self.folder_of(name))
        (self.root / f"copy of {name}").rename(self.folder_of(name))
        self.start(name)

    def trained_file(self, site):
        """A file that the model was trained on, and its key."""
        trained = {key for key, _, is_held_out in stored_photos(self.folders[site]) if not is_held_out}
        files = ((file, read_photo(file, self.data).key) for file in sorted((self.root / site).glob("*/*")))
        return next((file, key) for file, key in files if key in trained and key not in self.labels)

    def command(self, *arguments):
        """Run it, and wait for the version that it leads to."""
        version = self.status.version
        self.commands.start(*arguments).ends_with(0)
        self.until(lambda: fleet.status(self.out).version > version)

    def until(self, condition):
        def is_met():
            for command in self.running.values():
                assert command.process.poll() is None, command.output
            return condition()

        until(is_met)

    def drop(self, site, photos):
        files = []
        for path, label in photos:
            files.append(
                self.root / site / label / f"{path.parent.parent.name}-{path.parent.name}-{path.name}"
            )
            files[-1].parent.mkdir(exist_ok=True)
            shutil.copy(path, files[-1])
        self.dropped[site] |= {read_photo(path, self.data).key: path for path, _ in photos}
        return files

    def until_settled(self, set_aside=0):
        """Until the sites that are on have the version in service, and all their photos are in it.

        An honest batch that is held or refused is forced in, as an operator would, and counted.
        """

        def is_settled():
            self.status = status = fleet.status(self.out)
            for number, batch in status.batches.items():
                is_stopped = batch.state == "held" or (
                    batch.state == "set aside" and "refused" in batch.reason
                )
                if is_stopped and batch.photos < 100:
                    fleet.retry(self.out, number, force=True)
                    self.forced.append(batch.reason)
            devices = [device for device in status.devices if device.name in self.running]
            return (
                sum(device.set_aside for device in devices) == set_aside
                and all(
                    (one.version, one.waiting, one.learnt + one.set_aside)
                    == (status.version, 0, len(self.dropped[one.name]))
                    for one in devices
                )
                and not any(batch.state == "to retry" for batch in status.batches.values())
            )

        self.until(is_settled)

    def kill_in_update(self, name):
        """Returns whether the update was still unfinished when the process died."""
        service = ServiceFolder(self.out)
        number = service.read().next_version
        begun, end = service.version(number) / "checkpoint/fleet.json", time.monotonic() + 600
        while not begun.exists() and service.read().next_version == number:
            assert time.monotonic() < end
            time.sleep(0.01)
        self.kill(name)
        was_unfinished = service.read().next_version == number
        self.start(name)
        return was_unfinished

    def usage(self):

        memory = {}
        for name, command in self.running.items():
            processes = [psutil.Process(command.process.pid), *command.descendants()]
            memory[name] = sum(process.memory_info().rss for process in processes)
        disk = {name: disk_bytes(folder) for name, folder in {"server": self.out, **self.folders}.items()}
        return memory, disk, {name: len(photos) for name, photos in self.dropped.items()}


@pytest.mark.parametrize("learner", ["frozen", "trained"])
def test_a_month(learner, caltech, commands, tmp_path):
    month, set_aside, kills = Month(tmp_path, learner, commands), 0, []
    for day, photos in schedule(caltech).items():
        site = SITES[(day - 1) % 3]
        if day == AWAY.start:
            month.kill("cart")
        if day == AWAY.stop:
            versions = {device.name: device.version for device in month.status.devices}
            assert versions["cart"] < month.status.version - KEEP
            month.start("cart")
        files = month.drop(site, photos)
        kills += [KILLED_IN_UPDATE[day]] if day in KILLED_IN_UPDATE else []
        if kills and month.kill_in_update("server" if kills[0] == "server" else site):
            kills.pop(0)
        if day in KILLED_IDLE:
            month.kill(name := "server" if KILLED_IDLE[day] == "server" else site)
            month.start(name)

        if day == WRONG_LABELS:
            wrong, in_service = list(zip(files, photos, strict=True)), month.status.version
            month.until_settled(set_aside := len({read_photo(file, month.data).key for file in files}))
            assert month.status.version == in_service
            assert month.status.batches[max(month.status.batches)].state in ("held", "set aside")
        if day == CORRECTED:
            assert month.status.version >= in_service + CORRECTED - WRONG_LABELS - 1  # with no command
            for file, (path, _) in wrong:
                file.rename(file.parent.with_name(path.parent.name) / file.name)
            set_aside = 0
        month.until_settled(set_aside)

        if day == ROLLED_BACK:
            earlier = fleet.rollback(month.root / "fleet/server")
            batches = {n: one for n, one in fleet.status(month.out).batches.items() if "Rolled" in one.reason}
            month.until_settled(sum(batch.photos for batch in batches.values()))
            for folder in month.folders.values():
                model = onnxruntime.InferenceSession(folder / "model.onnx")
                assert model.get_modelmeta().custom_metadata_map["version"] == str(earlier)
            fleet.retry(month.out, *batches)
            month.until_settled()
            assert month.status.versions[month.status.version].parent >= earlier
        if day == MOVED:
            file, key = month.trained_file("dock")
            month.labels[key] = label = min(set(month.status.classes) - {file.parent.name})
            file.parent.with_name(label).mkdir(exist_ok=True)
            file.rename(file.parent.with_name(label) / file.name)
            month.until(lambda: any(batch.corrected for batch in fleet.status(month.out).batches.values()))
        if day == RENAMED:
            month.command(
                "classes", month.root / "fleet/server", f"--rename={month.status.classes[0]}=renamed"
            )
        if day == BACKED_UP:
            for name in RESTORED.values():
                month.back_up(name)
        if day == FORGOTTEN:
            file, key = month.trained_file("gate")
            del month.dropped["gate"][key]
            forgotten = read_photo(file, month.data).pixels.tobytes()
            month.commands.start("forget", month.folders["gate"], file).ends_with(0)
            file.unlink()
        if day in RESTORED:
            month.restore(RESTORED[day])
            told = "has batches that" if RESTORED[day] == "server" else "lacks some of its batches"
            month.running["server"].until_it_says(told)
        month.until_settled(set_aside)
        if (
            day % 4 == 0 and day < BACKED_UP and site in month.running and not set_aside
        ):  # old photos are deleted
            shutil.rmtree(files[0].parent)
        if day == MEASURED_FROM:
            before = month.usage()

    assert not kills
    assert len(month.forced) <= DAYS // 10, month.forced
    assert_flat(before, after := month.usage())
    record = ServiceFolder(month.out).read()
    assert "renamed" in month.status.classes
    learnt = {name: stored_photos(folder) for name, folder in month.folders.items()}
    for name, rows in learnt.items():
        assert sorted((key, label) for key, label, _ in rows) == sorted(
            (key, month.labels.get(key, path.parent.name)) for key, path in month.dropped[name].items()
        )
        if learner == "trained":
            buffer = StateStore(month.folders[name], record.kept[record.in_service].runs[name]).latest()
            assert all(image.numpy().tobytes() != forgotten for image in buffer.images)
            assert len(buffer.labels) > len(rows) / 2
    if learner == "frozen":
        assert_equals_one_run(month, learnt)
    accuracies = [tier.accuracy for tier in record.versions[record.in_service].tiers]
    print(f"{len(record.versions)} versions, {accuracies=}, {month.forced=}\n{before=}\n{after=}")


def assert_flat(before, after):
    """A photo's pixels take 3 kB at most here. More classes make a version larger."""
    for name, memory in before[0].items():
        assert after[0][name] < 1.1 * memory + 20e6, name
    assert after[1]["server"] < 1.2 * before[1]["server"]
    for name in SITES:
        assert after[1][name] < 1.1 * before[1][name] + 8000 * (after[2][name] - before[2][name]), name


def assert_equals_one_run(month, learnt):
    aliases = month.status.former_names
    lines = [
        f"{month.dropped[name][key].resolve()},{aliases.get(label, label)},{name},"
        f"{'test' if is_held_out else 'train'}"
        for name, rows in learnt.items()
        for key, label, is_held_out in rows
    ]
    (table := month.root / "all.csv").write_text("\n".join(["path,label,client,split", *lines]))
    config = drod.read_results(month.out / "current").config
    same = {"data.source": table, "data.extends": "", "seed": 0}
    drod.run(drod.load_settings(config, same), out=month.root / "one")
    toy.assert_same_model(month.out / "current", month.root / "one")
