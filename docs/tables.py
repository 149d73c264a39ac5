"""Rewrites the marked tables of the README and the docs from the runs in `results/`: `make tables`."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev

from drod import Results, read_results

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs" / "plus.md")
SEEDS = (0, 1, 2)
SCORES = ("Class-IL", "Tier 0", "Tier 1", "Tier 2", "Task-IL", "Forgetting")
INGREDIENTS = {
    "The `paper` recipe": "drod-paper-seed0",
    "+ `train.prior_correction`": "ingredients-1-prior",
    "+ `train.recalibrate`": "ingredients-2-recalibrate",
    "+ `method.server=orthogonal`": "ingredients-3-orthogonal",
    "+ `train.one_way`": "ingredients-4-one-way",
    "+ `continual.buffer_split=gentle`": "ingredients-5-gentle",
    "+ `train.favour_own_tier`, which makes `plus`": "drod-plus-seed0",
    "Width slicing with `paper`": "width-paper-seed0",
    "Width slicing with `plus`": "width-plus-seed0",
}
CONDITIONS = {
    **{f"CIFAR-100, seed {seed}": f"drod-{{}}-seed{seed}" for seed in SEEDS},
    "CIFAR-100, Dirichlet α = 0.3": "dirichlet-{}-seed0",
    "Fashion-MNIST in 5 tasks": "fashion-{}-seed0",
}


def laptop(name: str) -> Results:
    return read_results(ROOT / "results" / "laptop" / name)


def scores(run: Results) -> list[float]:
    return [
        run.fleet.class_il,
        *(tier.class_il for tier in run.tiers),
        run.fleet.task_il,
        run.fleet.forgetting,
    ]


def markdown(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rules = ["---", *["--:"] * (len(headers) - 1)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (headers, rules, *rows))


def headline() -> str:
    rows = []
    for recipe in ("paper", "plus"):
        by_score = zip(*(scores(laptop(f"drod-{recipe}-seed{seed}")) for seed in SEEDS), strict=True)
        rows.append([f"DROD, `{recipe}`", *(f"{fmean(seen):.1f} ± {stdev(seen):.1f}" for seen in by_score)])
    return markdown(["Recipe", *SCORES], rows)


def conditions() -> str:
    rows = []
    for title, name in CONDITIONS.items():
        paper, plus = (scores(laptop(name.format(recipe)))[:4] for recipe in ("paper", "plus"))
        changes = [f"{before:.1f} → {after:.1f}" for before, after in zip(paper, plus, strict=True)]
        rows.append([title, f"{plus[0] - paper[0]:+.1f}", *changes])
    return markdown(["`paper` → `plus`", "Lead", *SCORES[:4]], rows)


def fashion_bound() -> str:
    runs = {"`paper`, ER": "paper", "`paper`, `continual.method=joint`": "joint", "`plus`, ER": "plus"}
    rows = (
        [title, *(f"{score:.1f}" for score in scores(laptop(f"fashion-{name}-seed0"))[:4])]
        for title, name in runs.items()
    )
    return markdown(["Fashion-MNIST", *SCORES[:4]], rows)


def ingredients() -> str:
    rows = (
        [title, *(f"{score:.1f}" for score in scores(laptop(name)))] for title, name in INGREDIENTS.items()
    )
    return markdown(["Seed 0", *SCORES], rows)


def traffic() -> str:
    paper, plus = (laptop(f"drod-{recipe}-seed0").tiers for recipe in ("paper", "plus"))
    rows = (
        [
            title,
            *(f"{getattr(new, key) / getattr(old, key):.3f}×" for old, new in zip(paper, plus, strict=True)),
        ]
        for title, key in (("Bytes sent", "bytes_sent"), ("Bytes received", "bytes_received"))
    )
    return markdown(["`plus` against `paper`", *SCORES[1:4]], rows)


TABLES: dict[str, Callable[[], str]] = {
    table.__name__: table for table in (headline, conditions, fashion_bound, ingredients, traffic)
}


def rebuilt(page: str) -> str:
    marked = re.compile(r"(<!-- table: (\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)
    return marked.sub(lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n", page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(rebuilt(path.read_text(encoding="utf-8")), encoding="utf-8")
