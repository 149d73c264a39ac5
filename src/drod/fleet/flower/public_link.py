"""The `Link` of a deployed server: Flower's SuperLink on loopback, with Caddy on the public port."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from drod._utils.display import Display
from drod.fleet.flower.proxy import require_free, running_proxy
from drod.fleet.flower.server_end import flower_link
from drod.fleet.flower.superlink import running_superlink
from drod.fleet.folders.address import Address
from drod.fleet.folders.reading import ServerFolder
from drod.fleet.link import Link
from drod.fleet.services import free_address


@contextmanager
def public_link(folder: ServerFolder, listener: Address, display: Display) -> Iterator[Link]:
    require_free(listener)
    with ExitStack() as stack:
        superlink = stack.enter_context(running_superlink(folder, free_address()))
        services = [superlink.service]

        def watch() -> None:
            for service in services:
                service.require_running()

        link = stack.enter_context(flower_link(folder, superlink, watch, display))
        # Last, so that no client finds the port open before its key is registered.
        services.append(stack.enter_context(running_proxy(superlink, listener)))
        where = listener if listener.host else f"port {listener.port} of every interface"
        display.note(f"Listening on {where}, for clients that call {folder.address()}.")
        yield link
