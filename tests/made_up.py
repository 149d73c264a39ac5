"""Results with chosen numbers, so that no test of a report has to train."""

from html.parser import HTMLParser
from statistics import fmean

from drod.results.document import text_of
from drod.results.schema import RESULTS_FILE, Results, Scores, Seconds, TierResult, with_derived
from drod.settings import load_settings, to_toml


def tier(budget=1.0, class_il=50.0, **fields):
    macs, params = round(1e6 * budget), round(1e5 * budget)
    usual = {
        "clients": 3,
        "params": params,
        "macs": macs,
        "target_params": params,
        "target_macs": macs,
        "matched": True,
        "stream": (16, 32, 64, 128),
        "hidden": (16, 16, 32, 32, 64, 64, 128, 128),
        "exits": (8,),
        "shortcut_ratio": budget**0.25,
        "branch_ratio": budget**0.5,
        "task_il": 70 + class_il / 5,
        "forgetting": 25.0,
        "backward_transfer": -20.0,
        "class_il_matrix": ((80,), (90, 70), (50, 60, 75)),
        "task_il_matrix": ((80,), (95, 90), (85, 90, 95)),
        "test_images": (10, 10, 10),
        "test_hits": (5, 6, 7),
        "accuracy_per_image": 60.0,
        "accuracy_per_class": 60.0,
        "bytes_sent": 1_500_000,
        "bytes_received": 2_500_000_000,
    }
    return TierResult(budget=budget, class_il=class_il, **usual | fields)


def results(class_il=50.0, overrides=None, *, preset="demo", tier_fields=None, **fields):
    """A run whose tiers score one point apart, around `class_il`."""
    settings = load_settings(preset, overrides)
    budgets = settings.fleet.budgets
    tiers = fields.pop("tiers", None) or [
        tier(budget, class_il + (len(budgets) - 1) / 2 - index, **tier_fields or {})
        for index, budget in enumerate(budgets)
    ]
    usual = {
        "classes": ("ant", "bee", "cat"),
        "tasks": (("ant",), ("bee",), ("cat",)),
        "scored_on": "test",
        "fleet": Scores(
            class_il=fmean(one.class_il for one in tiers),
            task_il=fmean(one.task_il for one in tiers),
            forgetting=tiers[0].forgetting,
        ),
        "seconds": Seconds(setup=1, train=2, evaluate=3, total=6),
        "data_fingerprint": "f" * 16,
        "plugin_digests": {},
        "warnings": (),
        "versions": {"drod": "0.1.0"},
        "hardware": {"device": "cpu"},
    }
    return with_derived(Results(config=settings, tiers=tiers, **usual | fields), {})


def store(folder, finished):
    folder.mkdir(parents=True)
    (folder / "config.toml").write_text(to_toml(finished.config), encoding="utf-8")
    (folder / RESULTS_FILE).write_text(finished.model_dump_json(), encoding="utf-8")
    return folder


def part(document, name):
    return next((one for one in document.parts if getattr(one, "name", None) == name), None)


def rows(table):
    return [[text_of(entry) for entry in row] for block in table.blocks for row in block.rows]


class Page(HTMLParser):
    """The tags, links and text that a browser would find in a page."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)
