"""One client of a local fleet: `python -m drod.fleet.loopback CLIENT_FOLDER RUN_CONFIG`."""

import logging
import sys
from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.fleet.client_app.data import Partition
from drod.fleet.client_app.start import run_client
from drod.fleet.folders.reading import ClientFolder
from drod.settings import load_settings


def main(path: str, config: str) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("drod").setLevel(logging.INFO)
    folder, display = ClientFolder.find(Path(path)), Display()
    # With the whole roster, a client gets as many threads as in the simulator, and so the same rounding.
    settings = load_settings(Path(config))
    run_client(folder, settings, lambda: Partition(folder.path), display)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except DrodError as error:
        sys.exit(" ".join(str(error).splitlines()))
