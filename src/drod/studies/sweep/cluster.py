"""Runs cells as tasks on a Ray cluster that is up already."""

import logging
import math
import socket
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from drod._utils.errors import DrodError
from drod._utils.extras import require_extra
from drod.learners import learner_for
from drod.settings import Settings
from drod.settings.learners import is_unused
from drod.studies.sweep.cells import Cell
from drod.studies.sweep.node import pack_cell, run_remote_cell, write_folder
from drod.studies.sweep.worker import Failure

RETRIES = 3
"""Retries of a cell whose worker or node dies. An error in the cell itself would only recur."""

_CONNECT_SECONDS = 10


def require_cluster(address: str) -> None:
    """Raise at once if Ray is missing or `address` is unreachable. Ray would retry for many minutes."""
    try:
        place = urlsplit(address if address.startswith("ray://") else f"//{address}")
        host, port = place.hostname, place.port
    except ValueError:
        host = port = None
    if address != "auto" and not (host and port):
        raise DrodError(f"--ray takes HOST:PORT, ray://HOST:PORT or auto, not {address!r}.")
    require_extra("ray", "--ray", "Every node needs it too.")
    if host and port:
        try:
            socket.create_connection((host, port), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise _unreachable(address) from error


def run_on_ray(
    cells: Sequence[Cell], address: str, jobs: int | None
) -> Generator[tuple[Cell, Failure | None], None, None]:
    """Yield each cell once its files are back, or it has failed."""
    import ray

    with _connected(address):
        # A fresh process for each cell, as `run_remote_cell` requires.
        task = ray.remote(max_calls=1, max_retries=RETRIES)(run_remote_cell)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        requests = {cell.folder: request_for(cell.settings, nodes) for cell in cells}
        waiting = deque(cells)
        running: dict[Any, Cell] = {}
        try:
            while waiting or running:
                while waiting and len(running) < (jobs or len(cells)):
                    cell = waiting.popleft()
                    settings, resources = requests[cell.folder]
                    running[
                        task.options(name=cell.folder.name, **resources).remote(pack_cell(cell, settings))
                    ] = cell
                # With a timeout, so that Ctrl-C is heard.
                for reply in ray.wait(list(running), timeout=1)[0]:
                    cell = running.pop(reply)
                    yield cell, _store_result(reply, cell)
        finally:
            for reply in running:
                ray.cancel(reply, force=True)


def request_for(settings: Settings, nodes: Sequence[Mapping[str, float]]) -> tuple[Settings, dict[str, int]]:
    """A cell's settings limited to its Ray resources, and those: cores, memory, and a GPU if any."""
    runtime = settings.runtime
    cores = 1 if runtime.cores == "auto" else runtime.cores
    any_gpu = not is_unused("runtime.device", settings) and any(node.get("GPU", 0) for node in nodes)
    gpus = int(runtime.device.startswith("cuda") or (runtime.device == "auto" and any_gpu))
    # A cluster with no cores at all may be one that starts its workers on demand.
    fitting = [node for node in nodes if node.get("CPU", 0) >= cores and node.get("GPU", 0) >= gpus]
    if not fitting and any(node.get("CPU", 0) for node in nodes):
        raise DrodError(
            f"No node of the Ray cluster has {cores} CPU and {gpus} GPU for one cell. "
            "Lower runtime.cores, or change runtime.device."
        )
    # Ray shows a task only the GPU that it was given, whatever its number on the node.
    confined = runtime.model_copy(update={"cores": cores, "device": "cuda" if gpus else "cpu"})
    # Ray would queue for ever a task that asks for more than any node has. The cell checks for itself.
    most = max((node.get("memory", math.inf) for node in fitting), default=math.inf)
    # From the settings alone, since the data may be only on the nodes.
    needed = learner_for(settings).simulation_bytes(settings, cores)
    resources = {"num_cpus": cores, "num_gpus": gpus, "memory": int(min(needed, most))}
    return settings.model_copy(update={"runtime": confined}), resources


def _store_result(reply: Any, cell: Cell) -> Failure | None:
    import ray

    try:
        outcome = ray.get(reply)
        if isinstance(outcome, Failure):
            return outcome
        write_folder(outcome, cell.folder)
    except DrodError as error:
        return Failure(str(error))
    except ray.exceptions.RayTaskError as error:
        return Failure(f"A node could not run it: {error.cause!r}. Is drod installed there?", str(error))
    except ray.exceptions.RayError as error:
        return Failure(f"Ray gave up on it: {type(error).__name__}.", str(error))
    return None


@contextmanager
def _connected(address: str) -> Iterator[None]:
    import ray

    if ray.is_initialized():  # the caller's own connection, which is theirs to close
        yield
        return
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError as error:
        if type(error).__name__ == "AuthenticationError":  # by name, since older versions of Ray lack it
            raise DrodError(
                f"The Ray cluster at {address} wants its token. Set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN."
            ) from error
        raise _unreachable(address) from error
    except RuntimeError as error:  # such as another version of Ray or Python on the cluster
        raise DrodError(
            f"Cannot join the Ray cluster at {address}: {' '.join(str(error).split())}"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def _unreachable(address: str) -> DrodError:
    return DrodError(
        f"No Ray cluster answers at {address}. Check the address that `ray start --head` printed."
    )
