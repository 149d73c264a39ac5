from contextlib import ExitStack

import pytest
import toy_encoders as toy
from fastapi.testclient import TestClient
from recorder import Recorder

import drod
from drod.serving.start import open_app


@pytest.fixture(scope="session")
def exported(encoders, toy_photos, tmp_path_factory):
    """A calibrated model of ant, bee, cat, dog, elk and fox."""
    folder = tmp_path_factory.mktemp("served")
    toy.run(encoders, toy_photos, folder / "run")
    return drod.export(folder / "run", out=folder / "model.onnx").path


@pytest.fixture(scope="session")
def strangers(exported):
    """Four images that the model calls unknown."""
    images, _ = toy.photos([f"stranger {number}" for number in range(40)], 1)
    return images[[answer.unknown for answer in drod.Predictor(exported)(images)]][:4]


@pytest.fixture
def serve(exported):
    """Gives a client of a server in this process."""

    def start(model=exported, token=None, photos=None, keep_unsure=0):
        app = stack.enter_context(open_app(model, 0, token, photos, keep_unsure, Recorder()))
        return stack.enter_context(TestClient(app, "http://127.0.0.1:8000"))

    with ExitStack() as stack:
        yield start
