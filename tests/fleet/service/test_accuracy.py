"""A trained fleet that learns drop by drop, against one run on the same photos. `-s` prints the figures."""

from contextlib import closing

import numpy as np
import pytest
from fleet.watched import WatchedFleet

import drod
from drod.api import resolve_settings
from drod.data import load_dataset
from drod.fleet import gate
from drod.fleet.service.policy import UpdatePolicy

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report", "no_export")]

ROSTER = {"gate": 0, "dock": 1, "cart": 2}
CLASSES, PER_CLASS, DROPS = 10, 150, 15


def arrivals(labels, rng):
    """Each drop's rows. Two classes are there from the start, and the others trickle in from later on."""
    start = np.maximum(0, labels - 1) / CLASSES * 0.8
    return np.array_split(np.argsort(start + (1 - start) * rng.random(len(labels))), DROPS)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(("name", "size"), [("digits", 8), ("cifar100", 16)])
def test_it_ends_within_five_points_of_one_run_and_passes_the_gate(
    name, size, seed, request, tmp_path, monkeypatch
):
    source = name if name == "digits" else request.getfixturevalue(name)
    data = drod.load_settings("demo", {"data.source": source, "data.image_size": size}).data
    dataset, rng = load_dataset(data, drod.Display()), np.random.default_rng(seed)
    chosen, names = rng.permutation(len(dataset.classes))[:CLASSES], np.array(dataset.classes)
    # The digits' test split is just what the fleet would hold out, so it is given them all.
    parts = (dataset.train, dataset.test) if name == "digits" else (dataset.train,)
    images, labels = (np.concatenate([getattr(one, part) for one in parts]) for part in ("images", "labels"))
    own = [rng.permutation(np.flatnonzero(labels == label))[:PER_CLASS] for label in chosen]
    rows, is_test = np.concatenate(own), np.isin(dataset.test.labels, chosen)
    images, labels = images[rows], names[labels[rows]]
    test = {"x_test": dataset.test.images[is_test], "y_test": names[dataset.test.labels[is_test]]}
    np.savez(whole := tmp_path / "whole.npz", x_train=images, y_train=labels, **test)

    given = {"fleet.roster": ROSTER, "data.tasks": 1, "model.width": 16, "runtime.cores": 1, "seed": seed}
    settings, verdicts, judge = resolve_settings(None, str(whole), given, drod.Display()), [], gate.judge

    def note_the_default_verdict(counts, classes, taught, new_classes, margin, debt):
        verdicts.append(judge(counts, classes, taught, new_classes, UpdatePolicy.margin, debt))
        return judge(counts, classes, taught, new_classes, margin, debt)

    monkeypatch.setattr(gate, "judge", note_the_default_verdict)
    with closing(WatchedFleet(tmp_path, {}, settings, margin=100)) as made:
        for site in ROSTER:
            made.switch_on(site)
        made.start()
        for day, drop in enumerate(arrivals(np.repeat(range(CLASSES), list(map(len, own))), rng)):
            made.put(list(ROSTER)[day % len(ROSTER)], images[drop], labels[drop])
            assert made.settle().version == day + 1
        same = {"data.partition": "natural"}
        drod.run(
            settings, data=made.write_learnt(tmp_path / "same", ROSTER), out=tmp_path / "one", overrides=same
        )

    ours, theirs = (
        [tier.accuracy_per_image for tier in drod.evaluate(run, data=whole).tiers]
        for run in (made.version(), tmp_path / "one")
    )
    updates = [verdicts[start : start + len(ROSTER)] for start in range(0, len(verdicts), len(ROSTER))]
    refused = [gate.explain(update) for update in updates if gate.refuses(update)]
    print(f"\n{name}, seed {seed}: {np.round(ours, 1)} against {np.round(theirs, 1)} of one run.")
    print(f"The gate refused {len(refused)} of {len(updates)} updates.", *refused)
    assert all(one >= other - 5 for one, other in zip(ours, theirs, strict=True))
    assert len(refused) <= len(updates) / 10
