"""A tiny fleet's settings, and for each client a file of the images that the simulator would deal it."""

import numpy as np
import tiny

import drod
from drod.data import load_dataset, make_scenario

ROSTER = {"hall": 0, "porch": 1, "shed": 1}
IN_CLEAR = {"privacy.secure_aggregation": False}
SETTINGS = {key: value for key, value in tiny.TINY.items() if key != "fleet.clients"} | {
    **IN_CLEAR,
    "data.tasks": 2,
    "fleet.budgets": [1, 0.25],
    "fleet.roster": ROSTER,
    "train.rounds": 1,
    "train.batch": 16,
    "runtime.kernels": "reference",
}


class Sites:
    def __init__(self, whole, folder):
        self.whole, self.files, self._folder, self._simulated = whole, {}, folder, {}
        settings = drod.load_settings("demo", SETTINGS | {"data.source": whole})
        scenario = make_scenario(load_dataset(settings.data, drod.Display()), settings)
        names = np.array(scenario.classes)
        for client, name in enumerate(ROSTER):
            rows, scored = np.concatenate([task[client] for task in scenario.shards]), slice(client, None, 3)
            self.files[name] = folder / f"{name}.npz"
            np.savez(
                self.files[name],
                x_train=scenario.images[rows],
                y_train=names[scenario.labels[rows]],
                x_test=scenario.scored_images[scored],
                y_test=names[scenario.scored_labels[scored]],
            )

    def simulated(self, overrides=None):
        """The folder of the simulator's run on the same images."""
        if (key := repr(overrides or {})) not in self._simulated:
            out = self._folder / f"simulated-{len(self._simulated)}"
            drod.run("demo", data=self.whole, out=out, overrides=SETTINGS | (overrides or {}))
            self._simulated[key] = out
        return self._simulated[key]


def largest_difference(first, second):
    """Between the weights and statistics of two finished runs."""
    ours, theirs = tiny.final_tensors(first), tiny.final_tensors(second)
    assert ours.keys() == theirs.keys()
    return max(float((ours[name] - theirs[name]).abs().max()) for name in ours)


def write_classes(path, names, seed=0, per_class=12):
    """Noisy copies of a pattern that each class's name decides."""
    rng, arrays = np.random.default_rng(seed), {}
    patterns = np.stack(
        [np.random.default_rng(list(name.lower().encode())).integers(40, 216, (8, 8, 3)) for name in names]
    )
    for split, count in (("train", per_class), ("test", 4)):
        labels = np.repeat(np.arange(len(names)), count)
        noise = rng.integers(-40, 40, (len(labels), 8, 8, 3))
        arrays |= {
            f"x_{split}": (patterns[labels] + noise).astype(np.uint8),
            f"y_{split}": np.array(names)[labels],
        }
    np.savez(path, **arrays)
    return path
