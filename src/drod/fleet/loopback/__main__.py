"""One client of a local fleet: `python -m drod.fleet.loopback CLIENT_FOLDER RUN_CONFIG`."""

import logging
import sys
from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.fleet.client_app.start import serve, single_run_app
from drod.fleet.folders.reading import ClientFolder
from drod.runs.client_data import Partition
from drod.settings import load_settings


def main(path: str, config: str) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("drod").setLevel(logging.INFO)
    folder = ClientFolder.find(Path(path))
    display = Display()
    # With the whole roster, a client gets as many threads as in the simulator, and so the same rounding.
    settings = load_settings(Path(config))
    serve(folder, single_run_app(folder.path, settings, display, Partition(folder.path)), display)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except DrodError as error:
        sys.exit(" ".join(str(error).splitlines()))
