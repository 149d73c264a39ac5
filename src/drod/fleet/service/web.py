"""Serves the status, read-only: a page that loads nothing and runs no script, its JSON, and the metrics."""

import math
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from prometheus_client import CONTENT_TYPE_LATEST

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.fleet.folders.address import Address
from drod.fleet.service.metrics import status_metrics
from drod.fleet.service.record import ServiceFolder
from drod.fleet.service.status import Status, read_status
from drod.fleet.service.tables import headline, status_tables, steps_table, summary
from drod.results.document import Block, Chart, Document, Table
from drod.results.figures import COLOURS, MARKERS
from drod.results.formats.html import to_html
from drod.results.labels import one_line, shortened

_SECONDS_TO_REFRESH = 30
_ROUTES: dict[str, tuple[str, Callable[[Status], bytes]]] = {
    "/": ("text/html; charset=utf-8", lambda status: status_html(status).encode(errors="replace")),
    "/status.json": ("application/json", lambda status: status.model_dump_json().encode()),
    "/metrics": (CONTENT_TYPE_LATEST, status_metrics),
}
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


@contextmanager
def status_page(folder: ServiceFolder, address: Address, display: Display) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            if not (route := _ROUTES.get(self.path.partition("?")[0])):
                return self.send_error(HTTPStatus.NOT_FOUND)
            try:
                body = route[1](read_status(folder))
            except DrodError as error:
                return self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, explain=str(error))
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", route[0])
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            self.send_header("Refresh", str(_SECONDS_TO_REFRESH))
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(body)
            return None

        def log_message(self, format: str, *args: object) -> None:
            """A scrape every few seconds would fill the log."""

    class Listener(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET

    try:
        listener = Listener(address, Handler)
    except OSError as error:
        raise DrodError(f"Cannot listen on {address}: {error.strerror}. Choose another --status.") from error
    display.note(f"The status page is at http://{address}/.")
    if not address.listener().host:
        display.warn(f"Whoever can reach {address} can read the status page. It asks for no password.")
    with listener:
        threading.Thread(target=listener.serve_forever, name="drod-status", daemon=True).start()
        try:
            yield
        finally:
            listener.shutdown()


def status_html(status: Status) -> str:
    parts: list[Table | Chart] = [
        Table("", table.title, table.caption, table.headers, [Block(table.rows)], table.text_columns)
        for table in (steps_table(status), *status_tables(status))
        if table.rows
    ]
    charts = [chart for chart in _charts(status) if chart]
    place = next((index for index, part in enumerate(parts) if part.title.startswith("Accuracy")), len(parts))
    parts[place:place] = charts
    return to_html(Document(headline(status), summary(status), status.warnings, parts), _STYLE)


def _charts(status: Status) -> tuple[Chart | None, ...]:
    served = {
        number: version.tiers
        for number, version in status.versions.items()
        if version.outcome == "accepted" and not version.absent
    }
    if len(served) < 2:
        return ()
    tiers = range(len(served[max(served)]))
    by_tier = {f"Tier {tier}": [scores[tier].accuracy for scores in served.values()] for tier in tiers}
    by_site = {
        client.name: [scores[client.tier].by_site.get(client.name) for scores in served.values()]
        for client in status.devices
        if client.tier in tiers
    }
    return (
        _chart(
            "Tiers over versions",
            "Of the versions that led to the one in service and that every site scored. Each has more "
            "images.",
            list(served),
            by_tier,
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
        axes = figure.subplots()
        every = math.ceil(len(versions) / _MOST_MARKS)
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
