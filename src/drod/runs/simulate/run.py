"""From settings to a simulated run: its data, its tiers and its first state."""

from pathlib import Path

from drod._utils.display import Display
from drod._utils.files import as_path
from drod.data import Stream, class_count, load_dataset, make_stream
from drod.federated.memory import check_memory
from drod.federated.server import Schedule
from drod.methods.experiment import Experiment
from drod.nn.engine import choose_runtime
from drod.results.schema import Results
from drod.runs.checkpoint import CHECKPOINT_FILE, RunState
from drod.runs.extension.growth import grown_ladder
from drod.runs.extension.parent import Parent, read_parent
from drod.runs.extension.stream import continued
from drod.runs.folder import check_holds_buffers
from drod.runs.limits import meet_limits
from drod.runs.pretrained_start import read_pretrained
from drod.runs.simulate.in_folder import prepare, run_in_folder
from drod.runs.simulate.start import extended_state, first_state, pool_tasks
from drod.runs.simulate.training import Stopwatch
from drod.runs.simulate.transport import Connect, simulated_clients
from drod.settings import Settings


def simulate(
    settings: Settings, out: Path, display: Display, connect: Connect = simulated_clients
) -> Results:
    stopwatch = Stopwatch()
    if connect is simulated_clients:
        check_holds_buffers(out)
    if settings.data.extends:
        check_holds_buffers(as_path(settings.data.extends))
    parent = read_parent(settings, out) if settings.data.extends else None
    if settings.fleet.limits and not parent:
        settings = meet_limits(settings, class_count(settings.data, display))
    experiment, _ = prepare(settings, out)
    # Before the images are decoded, which can take long, and before `out` is tied to these settings.
    is_new = not parent and not (out / CHECKPOINT_FILE).exists()
    pretrained = read_pretrained(settings, display) if is_new and settings.model.pretrained else None
    stream, rounds = _lay_out(experiment, parent, display)
    if parent:
        ladder = grown_ladder(parent.state.server.model.ladder, len(stream.classes))
    else:
        ladder = experiment.ladder(len(stream.classes))
    largest_shard = max(len(shard) for task in stream.shards for shard in task)
    runtime = choose_runtime(settings, experiment.step_images(largest_shard))
    check_memory(experiment, ladder, runtime, largest_shard, len(stream.labels))

    def start() -> RunState:
        if parent:
            return extended_state(experiment, ladder, stream, parent.state)
        return first_state(experiment, ladder, stream, pretrained)

    return run_in_folder(
        experiment, runtime, stream, Schedule(stream.tasks, rounds), start, out, display, stopwatch, connect
    )


def _lay_out(experiment: Experiment, parent: Parent | None, display: Display) -> tuple[Stream, int]:
    """The data, and the rounds that each of its tasks gets."""
    settings, known = experiment.settings, parent.state.ledger.classes if parent else ()
    dataset = load_dataset(settings.data, display, known)
    for note in dataset.notes:
        display.note(note)
    stream, rounds = make_stream(dataset, settings, known), settings.train.rounds
    if experiment.continual.pools_tasks:
        stream, rounds = pool_tasks(stream), rounds * len(stream.tasks)
    return (continued(parent, stream, experiment, display) if parent else stream), rounds
