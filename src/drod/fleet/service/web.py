"""Serves the status, read-only: the page, its JSON, and the metrics."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.fleet.folders.address import Address
from drod.fleet.service.metrics import status_metrics
from drod.fleet.service.page import status_html
from drod.fleet.service.record import ServiceFolder
from drod.fleet.service.status import Status, read_status

_SECONDS_TO_REFRESH = 30
_ROUTES: dict[str, tuple[str, Callable[[Status], bytes]]] = {
    "/": ("text/html; charset=utf-8", lambda status: status_html(status).encode(errors="replace")),
    "/status.json": ("application/json", lambda status: status.model_dump_json().encode()),
    "/metrics": (CONTENT_TYPE_LATEST, status_metrics),
}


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
