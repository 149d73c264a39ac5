"""One run in one folder: started, resumed, or found finished. A real fleet's server comes here too."""

from collections.abc import Callable
from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.files import write_text
from drod.data import Stream
from drod.federated.memory import check_memory
from drod.federated.server import Schedule
from drod.methods.experiment import Experiment, assemble
from drod.nn.engine import Runtime, choose_runtime
from drod.results.run_report import write_run_report
from drod.results.schema import REPORT_FILE, RESULTS_FILE, Results, read_results
from drod.runs.checkpoint import RunState, read_checkpoint
from drod.runs.folder import check_folder, check_same_settings, claim_folder
from drod.runs.held_out import write_held_out
from drod.runs.limits import limit_warnings
from drod.runs.model_file import MODEL_FILE, TrainedModel, write_model
from drod.runs.round_log import require_tensorboard
from drod.runs.simulate.training import Stopwatch, train, warn_once
from drod.runs.simulate.transport import Connect
from drod.runs.tier_plans import budget_warnings, describe_tiers
from drod.settings import Settings


def prepare(settings: Settings, out: Path) -> tuple[Experiment, Runtime]:
    """Make every check that needs no data."""
    experiment, runtime = assemble(settings), choose_runtime(settings)
    if settings.runtime.tensorboard:
        require_tensorboard()
    check_memory(experiment, experiment.ladder(classes=2), runtime, largest_shard=1, images=0)
    check_folder(out, experiment.settings)
    return experiment, runtime


def run_in_folder(
    experiment: Experiment,
    runtime: Runtime,
    stream: Stream,
    schedule: Schedule,
    start: Callable[[], RunState],
    out: Path,
    display: Display,
    stopwatch: Stopwatch,
    connect: Connect,
) -> Results:
    """`start` makes the first state, and is called only if `out` has no checkpoint."""
    settings = experiment.settings
    with claim_folder(out, settings):
        lost = [name for name in (RESULTS_FILE, MODEL_FILE, REPORT_FILE) if not (out / name).exists()]
        if not lost:
            results = read_results(out)
            _check_same_run(out, experiment, stream, results.config, results.data_fingerprint)
            _warn_of_changed_plugins(experiment, results.plugin_digests, display)
            display.note(f"{out} holds this run, finished.")
            return results
        if state := read_checkpoint(out):
            _check_same_run(out, experiment, stream, state.settings, state.ledger.data_fingerprint)
            _warn_of_changed_plugins(experiment, state.ledger.plugin_digests, display)
            display.note(f"Resuming {out} after round {state.server.elapsed - state.ledger.first_round}.")
        elif kept := [name for name in (RESULTS_FILE, MODEL_FILE) if name not in lost]:
            raise DrodError(
                f"{out} lacks {listing(lost)}, and has no checkpoint to write that from. "
                f"Training again would overwrite {listing(kept)}, so choose another --out."
            )
        state = (state or start()).to(runtime.device)
        ladder = state.server.model.ladder
        plans = describe_tiers(ladder, experiment)
        # An extension's shapes were matched for a smaller head, and are not solved again.
        misses = (
            limit_warnings(ladder, settings) if settings.data.extends else budget_warnings(plans, settings)
        )
        warn_once(state.ledger, [*stream.warnings, *misses], display)

        train(experiment, runtime, stream, schedule, state, out, display, stopwatch, connect)

        if len(stream.scored_labels):
            write_held_out(out, stream)
        write_model(out, TrainedModel(state.server.model, stream.classes, settings.data.resize))
        stopwatch.lap(state.ledger, None)
        results = state.ledger.results(settings, plans, runtime.describe())
        write_run_report(out, results)
        # Last, because it marks the run as finished.
        write_text(out / RESULTS_FILE, results.model_dump_json(indent=1) + "\n")
        return results


def _check_same_run(
    out: Path, experiment: Experiment, stream: Stream, settings: Settings, fingerprint: str
) -> None:
    check_same_settings(out, settings, experiment.settings)
    if fingerprint != stream.fingerprint:
        origins = " or ".join(filter(None, (settings.data.source, settings.data.extends)))
        raise DrodError(
            f"{out} holds a run on other data: {origins} has changed since it began. "
            "Restore the data, or choose another --out."
        )


def _warn_of_changed_plugins(experiment: Experiment, digests: dict[str, str], display: Display) -> None:
    for plugin, digest in experiment.plugin_digests.items():
        if digests.get(plugin) != digest:
            display.warn(f"The plugin {plugin} has changed since this run began.")
