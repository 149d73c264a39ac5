"""The figures and tables of the three sets of photos."""

from collections.abc import Callable
from functools import cache, partial
from statistics import fmean
from typing import NamedTuple

from matplotlib.figure import Figure

from docs.rebuild.markdown import spread, table
from docs.rebuild.runs import ROOT, TIERS, Score, Seeds
from drod import Results, Settings, read_results
from drod.results.document import Chart
from drod.results.figures import COLOURS, MARKERS

SETS = {"grocery": "Grocery", "coffee": "Coffee leaves", "caltech": "Caltech"}


class Arm(NamedTuple):
    """What sets one of these runs apart from the others. drod chose the rest."""

    start: str = "pretrained"
    geometry: str = "drod"
    partition: str = "iid"
    clients: tuple[int, ...] = (3, 3, 4)

    @classmethod
    def of(cls, settings: Settings) -> "Arm":
        start = (
            "frozen" if settings.learner == "frozen" else "pretrained" if settings.model.pretrained else ""
        )
        return cls(start, settings.method.geometry, settings.data.partition, tuple(settings.fleet.clients))


DROD = Arm()
FROZEN = Arm(start="frozen")
ARMS = {
    "DROD": DROD,
    "Width slicing, same start": Arm(geometry="width"),
    "DROD from nothing": Arm(start=""),
    "Frozen encoders": FROZEN,
}
OTHER_FLEETS = {
    "DROD, Dirichlet α = 0.3": Arm(partition="dirichlet"),
    "DROD, all ten clients in tier 0": Arm(clients=(10, 0, 0)),
}


@cache
def _stored() -> list[Results]:
    return [read_results(folder) for folder in sorted(ROOT.glob("results/photos/*/"))]


def _seeds(name: str, arm: Arm) -> Seeds:
    own = (run for run in _stored() if run.config.data.source == f"data/{name}")
    return {run.config.seed: run for run in own if Arm.of(run.config) == arm}


def _per_image(tier: int) -> Score:
    return lambda run: run.tiers[tier].accuracy_per_image


def _accuracies(runs: Seeds) -> list[str]:
    return [spread(runs, _per_image(tier)) for tier in range(len(TIERS))]


def _millions(runs: Seeds) -> list[float]:
    return [tier.macs / 1e6 for tier in runs[0].tiers] if runs else []


def photo_figures() -> str:
    rows = []
    for name, title in SETS.items():
        for place, (label, arm) in enumerate((ARMS | (OTHER_FLEETS if name == "grocery" else {})).items()):
            runs = _seeds(name, arm)
            costs = ", ".join(f"{cost:,.0f}" for cost in _millions(runs))
            rows.append(["" if place else title, label, *_accuracies(runs), costs])
    return table(["Photos", "Learner", *TIERS, "Million multiply-adds"], rows, text_columns=2)


def learners() -> str:
    def row(label: str, arm: Arm) -> list[str]:
        by_set = (_seeds(name, arm).values() for name in SETS)
        tiers = range(len(TIERS))
        scores = (", ".join(f"{fmean(map(_per_image(tier), runs)):.0f}" for tier in tiers) for runs in by_set)
        return [label, ", ".join(f"{cost:,.0f}" for cost in _millions(_seeds("grocery", arm))), *scores]

    rows = [row("`drod run --data`", DROD), row("`drod run frozen --data`", FROZEN)]
    return table(["For tiers 0, 1 and 2", "Million multiply-adds", *SETS.values()], rows)


def _draw(name: str, figure: Figure) -> None:
    axes = figure.subplots()
    for (label, arm), colour, marker in zip(ARMS.items(), COLOURS, MARKERS, strict=False):
        if runs := _seeds(name, arm):
            scores = [fmean(map(_per_image(tier), runs.values())) for tier in range(len(TIERS))]
            label = f"{label}: {', '.join(f'{score:.1f}' for score in reversed(scores))}"
            style = {"zorder": 3} if arm == DROD else {"linestyle": "--"}
            axes.plot(_millions(runs), scores, color=colour, marker=marker, label=label, **style)
    axes.set(title=SETS[name], xscale="log", xlim=(1.5, 3000))
    axes.set(xlabel="Million multiply-adds for one image", ylabel="Accuracy per image (%)")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


TABLES: tuple[Callable[[], str], ...] = (photo_figures, learners)
CHARTS = tuple(
    Chart(f"photos-{name}", title, "", (7, 2.4), partial(_draw, name)) for name, title in SETS.items()
)
