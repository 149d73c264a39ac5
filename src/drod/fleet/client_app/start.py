"""Starts the client of whichever learner the settings name, and answers the server until the run ends."""

from collections.abc import Callable
from contextlib import ExitStack

from drod._utils.display import Display
from drod.fleet.client_app.data import ClientData
from drod.fleet.flower.client_end import FlowerNode
from drod.fleet.folders.reading import ClientFolder
from drod.settings import Settings


def run_client(
    folder: ClientFolder, settings: Settings, load_data: Callable[[], ClientData], display: Display
) -> None:
    """Raises if either side refuses the other. The data is loaded last, since that takes longest."""
    with ExitStack() as stack:
        stack.enter_context(folder.locked())
        node = FlowerNode(folder, display)
        if settings.learner == "frozen":
            from drod.fleet.client_app.frozen import FrozenClient
            from drod.frozen.features import require_onnx

            require_onnx(["onnxruntime"])
            app = FrozenClient(folder.path, settings, load_data(), display).app()
        else:
            from drod.fleet.client_app.trainer import SliceTrainer
            from drod.methods.experiment import assemble
            from drod.nn.engine import Workers, choose_runtime

            experiment, runtime = assemble(settings), choose_runtime(settings)
            workers = stack.enter_context(Workers(runtime))
            app = SliceTrainer(folder.path, experiment, load_data(), runtime, workers, display).app()
        node.serve(app)
    if app.refusal:
        raise app.refusal
