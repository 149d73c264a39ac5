"""The status page, in the template of a run's report: it loads nothing else, and runs no script."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from drod.fleet.service.status import Status
from drod.fleet.service.tables import headline, status_tables, summary
from drod.results.document import Block, Chart, Document, Table
from drod.results.figures import COLOURS, MARKERS
from drod.results.formats.html import to_html
from drod.results.labels import one_line, shortened

# Narrow enough for its words to stay legible on a phone.
_INCHES = (3.8, 2.7)
_MOST_MARKS = 30
_LONGEST_LABEL = 14
_STYLE = """td.words:first-child { min-width: 0; }
td.words:first-child, td.words:last-child { overflow-wrap: anywhere; }
@media (max-width: 32rem) {
  body { margin-block: 1rem; padding: 0 .6rem; }
  table { font-size: .72rem; width: 100%; }
  th, td { padding: .25rem .2rem; }
}
"""


def status_html(status: Status) -> str:
    parts: list[Table | Chart] = [
        Table("", one.title, one.caption, one.headers, [Block(one.rows)], one.text_columns)
        for one in status_tables(status)
    ]
    charts = [chart for chart in _charts(status) if chart]
    place = next((index for index, part in enumerate(parts) if part.title.startswith("Accuracy")), len(parts))
    parts[place:place] = charts
    return to_html(Document(headline(status), summary(status), status.warnings, parts), _STYLE)


def _charts(status: Status) -> tuple[Chart | None, ...]:
    served = {number: one.tiers for number, one in status.versions.items() if one.outcome == "accepted"}
    if len(served) < 2:
        return ()
    tiers = range(len(served[max(served)]))
    by_tier = {f"Tier {tier}": [scores[tier].accuracy for scores in served.values()] for tier in tiers}
    by_site = {
        one.name: [scores[one.tier].by_site.get(one.name) for scores in served.values()]
        for one in status.devices
        if one.tier in tiers
    }
    return (
        _chart(
            "Tiers over versions", "Of the versions that led to the one in service.", list(served), by_tier
        ),
        _chart(
            "Sites over versions", "Each site's own tier, on its own held-out images.", list(served), by_site
        ),
    )


def _chart(
    title: str, caption: str, versions: list[int], lines: Mapping[str, Sequence[float | None]]
) -> Chart | None:
    scored = [(name, line) for name, line in lines.items() if any(value is not None for value in line)]
    if len(scored) > len(COLOURS):
        caption += f" These are the first {len(COLOURS)}."

    def draw(figure: Figure) -> None:
        axes, every = figure.subplots(), math.ceil(len(versions) / _MOST_MARKS)
        for (_, line), colour, marker in zip(scored, COLOURS, MARKERS, strict=False):
            values = [math.nan if value is None else value for value in line]
            axes.plot(
                versions, values, color=colour, marker=marker, markersize=3, markevery=every, clip_on=False
            )
        axes.set(xlabel="Version", ylabel="Accuracy (%)", ylim=(0, 100))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        names = [shortened(one_line(name), _LONGEST_LABEL) for name, _ in scored[: len(COLOURS)]]
        figure.legend(axes.lines, names, loc="outside upper center", ncols=3)

    return Chart("", title, caption, _INCHES, draw) if scored else None
