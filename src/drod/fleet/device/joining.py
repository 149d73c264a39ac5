"""A client's process, from its folder to its final tier."""

from drod._utils.display import Display
from drod.fleet.device.device import Device
from drod.fleet.device.holdings import Holdings
from drod.fleet.flower.client_end import FlowerNode
from drod.fleet.folders.reading import ClientFolder
from drod.methods.experiment import Experiment
from drod.nn.engine import Runtime, Workers


def join(
    folder: ClientFolder,
    node: FlowerNode,
    experiment: Experiment,
    holdings: Holdings,
    runtime: Runtime,
    display: Display,
) -> None:
    with Workers(runtime) as workers:
        device = Device(folder.path, experiment, holdings, runtime, workers, display)
        node.serve(device)
    if device.refusal:
        raise device.refusal
