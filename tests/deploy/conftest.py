import pytest
from months import FIRST, LATER, train, write_colours


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"), [*FIRST, *LATER], test=8)


@pytest.fixture(scope="session")
def finished(colours, tmp_path_factory):
    """A run with all that an export could lose: corrected heads, rolled channels and an inner exit."""
    folder = tmp_path_factory.mktemp("finished")
    methods = {"continual.method": "bic", "method.scheme": "fedrolex", "method.geometry": "depth"}
    train(colours, folder, methods | {"train.rounds": 3, "train.epochs": 4, "model.width": 8})
    return folder
