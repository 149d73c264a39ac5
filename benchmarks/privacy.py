"""What privacy costs. `python -m benchmarks.privacy cost CIFAR100`, or `accuracy` or `service PHOTOS`."""

import math
import tempfile
import time
from contextlib import suppress
from itertools import product
from statistics import fmean, median, stdev

import numpy as np
import typer

import drod
from benchmarks.gate import DROPS, drops, features_of
from drod.cli.options import SetOption
from drod.cli.terminal import print_table
from drod.data import load_dataset
from drod.data.formats import open_source
from drod.fleet.service.policy import photos_short_of_noise
from drod.fleet.service.record import ServiceRecord
from drod.fleet.wire import Report
from drod.frozen.noisy import class_sums, nearest_mean_heads, plan_noise
from drod.privacy.thresholds import counting_step
from drod.settings.keys import parse_assignments
from drod.settings.privacy import PrivacySettings

app = typer.Typer()

_SECURE = {"privacy.secure_aggregation": True}
_TIERS = np.repeat([0, 1, 2], [3, 3, 4])


class _EnoughError(Exception):
    pass


def _first_rounds(data: str, overrides: dict[str, object], rounds: int) -> tuple[float, float]:
    """The median processor seconds of the rounds after the first, and the bytes of one, both ways."""
    times, records = [], []

    def on_round(record: dict[str, float]) -> None:
        times.append(time.process_time())
        records.append(record)
        if len(times) > rounds:
            raise _EnoughError

    with tempfile.TemporaryDirectory() as out, suppress(_EnoughError):
        drod.run("laptop", data=data, out=out, overrides=overrides, display=drod.Display(), on_round=on_round)
    return median(np.diff(times)), sum(value for name, value in records[-1].items() if "bytes" in name)


@app.command()
def cost(data: str, rounds: int = 4) -> None:
    """A simulated `laptop` round on one core, in the first task, whose rounds are the shortest."""
    rows = []
    for clients in ([3, 3, 4], [30, 30, 40]):
        own = {"fleet.clients": clients, "runtime.cores": 1}
        plain, secure = (_first_rounds(data, own | more, rounds) for more in ({}, _SECURE))
        seconds = (f"{one[0]:.2f}" for one in (plain, secure))
        rows.append([str(sum(clients)), *seconds, *(f"{secure[n] / plain[n]:.3f}" for n in (0, 1))])
    print_table(["Clients", "Plain, s", "Secure, s", "Time", "Bytes"], rows)


@app.command()
def accuracy(photos: str, runs: int = 3, assignments: SetOption = None) -> None:
    """Accuracy per image on the test split, with ten clients. Run n has the seed n, and noise of its own."""
    base = {"data.source": photos, "data.partition": "iid", "fleet.clients": [3, 3, 4], "runtime.cores": 1}
    base |= parse_assignments(assignments or [])
    classes = list(open_source(drod.load_settings("frozen", base).data, drod.Display()).classes)

    def private(epsilon: float) -> dict[str, object]:
        return _SECURE | {"privacy.epsilon": epsilon, "privacy.classes": classes}

    cases = {"Secure aggregation alone": _SECURE}
    cases |= {f"ε = {epsilon}": private(epsilon) for epsilon in (32, 8, 2)}
    cases |= {
        "ε = 8, two may drop out": private(8) | {"privacy.dropouts": 2},
        "ε = 8, no secure aggregation": private(8) | dict.fromkeys(_SECURE, False),
    }
    rows = []
    for name, overrides in cases.items():
        found = []
        for seed in range(runs):
            with tempfile.TemporaryDirectory() as out:
                settings = drod.load_settings("frozen", base | overrides | {"seed": seed})
                found.append(
                    [
                        one.accuracy_per_image
                        for one in drod.run(settings, out=out, display=drod.Display()).tiers
                    ]
                )
        rows.append([name, *(f"{fmean(tier):.1f} ± {stdev(tier):.1f}" for tier in zip(*found, strict=True))])
    print_table(["", "Tier 0", "Tier 1", "Tier 2"], rows)


def _updates(owners: np.ndarray, arrivals: list[np.ndarray], record: ServiceRecord) -> dict[int, np.ndarray]:
    """The rows of each update that the service's own rule starts, by the drop after which it does."""
    step = counting_step(record.privacy)
    updates = {}
    waiting = arrivals[0][:0]
    for day, rows in enumerate(arrivals, 1):
        waiting = np.concatenate([waiting, rows])
        counts = np.bincount(owners[waiting]).tolist()
        if photos_short_of_noise(record, (Report(steps=count // step) for count in counts)) <= 0:
            updates[day] = waiting
            waiting = waiting[:0]
    return updates


def _noisy_sums(
    features: np.ndarray,
    labels: np.ndarray,
    tiers: np.ndarray,
    privacy: PrivacySettings,
    widths: list[int],
    rng: np.random.Generator,
) -> np.ndarray:
    """One secure total of N photos, whose clients are in `tiers` [N]."""
    chunks = ((labels[tiers == tier], features[tiers == tier, :width]) for tier, width in enumerate(widths))
    sums = class_sums(chunks, len(privacy.classes), widths).astype(np.float64)
    clients = {str(client): tier for client, tier in enumerate(_TIERS.tolist())}
    for block in plan_noise(clients, privacy, widths):
        part = sums[:, block.columns]
        part += rng.normal(0, block.scale * math.sqrt(len(block.quota.names)), part.shape)
    return sums


@app.command()
def service(photos: str, runs: int = 3) -> None:
    """Ten clients under secure aggregation get the training photos in 30 drops.

    No fleet is started. The noise is NumPy's, with the variance of all the clients' shares.
    """
    settings = drod.load_settings("frozen", {"data.source": photos})
    dataset = load_dataset(settings.data, drod.Display())
    labels = dataset.train.labels
    widths, (features, test_features) = features_of(settings, dataset.train, dataset.test)
    orders = ("at random", "a trickle", "whole classes")
    cases = [
        *product([8], orders, ("all clients", "one client"), ["the service's"]),
        (8, "at random", "all clients", "each drop"),
        *product((32, 8, 2), ["at random"], ["all clients"], ["one"]),
    ]
    table = []
    for epsilon, order, spread, rule in cases:
        privacy = PrivacySettings(secure_aggregation=True, epsilon=epsilon, classes=dataset.classes)
        record = ServiceRecord(id="0" * 8, learner="frozen", server="", privacy=privacy)
        found = []
        days = []
        for seed in range(runs):
            rng = np.random.default_rng(seed)
            shuffled = np.array_split(rng.permutation(len(labels)), DROPS)
            arrivals = shuffled if order == "at random" else drops(labels, order, rng)
            owners = rng.integers(0, len(_TIERS), len(labels))
            for day, rows in enumerate(arrivals if spread == "one client" else ()):
                owners[rows] = day % len(_TIERS)
            updates = {
                "the service's": _updates(owners, arrivals, record),
                "each drop": dict(enumerate(arrivals, 1)),
                "one": {DROPS: np.concatenate(arrivals)},
            }[rule]
            totals = [
                _noisy_sums(features[rows], labels[rows], _TIERS[owners[rows]], privacy, widths, rng)
                for rows in updates.values()
            ]
            heads = nearest_mean_heads(np.sum(totals, axis=0), widths)
            found.append(
                [100 * np.mean(head.logits(test_features).argmax(1) == dataset.test.labels) for head in heads]
            )
            days.append("+".join(map(str, updates)))
        accuracies = (f"{fmean(tier):.1f} ± {stdev(tier):.1f}" for tier in zip(*found, strict=True))
        when = ", ".join(days) if rule == "the service's" else rule
        table.append([str(epsilon), order, spread, when, *accuracies])
    headers = ["ε", "Classes", "A drop goes to", "Updates after drops", "Tier 0", "Tier 1", "Tier 2"]
    print_table(headers, table, 4)


if __name__ == "__main__":
    app()
