"""The one driver. It starts or resumes a run in its folder, runs the rounds, and writes the results.

A `ClientSource` says where the clients are, and a `Learner` how they learn.
"""

import time
from functools import partial
from pathlib import Path

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.files import write_text
from drod.answers.review import SUSPECTS_PAGE, LoadedTier
from drod.data import Scenario
from drod.exchange.rounds import Exchange, RoundRecord
from drod.results.labels import few_images_note
from drod.results.run_report import write_run_report
from drod.results.schema import REPORT_FILE, RESULTS_FILE, Results, read_results
from drod.results.scoring import Score
from drod.runs import MODEL_FILE
from drod.runs.calibration import calibrate_tiers
from drod.runs.client_scores import score_on_clients
from drod.runs.folder import check_same_settings, claim_folder
from drod.runs.held_out import write_held_out
from drod.runs.history import History
from drod.runs.learner import ClientSource, Learner, Server
from drod.runs.review import review_run
from drod.runs.round_log import OnRound, round_log, round_numbers
from drod.settings import Settings


class MethodChanged(DrodError):
    """A run cannot go on, since its result would be neither the old method's nor the new one's."""


def drive(
    learner: Learner,
    settings: Settings,
    out: Path,
    source: ClientSource,
    display: Display,
    on_round: OnRound | None = None,
) -> Results:
    """Bring the run in `out` to its end, whether it is new, interrupted or already finished."""
    stopwatch = _Stopwatch()
    server = learner.open_server(settings, out, source, display)
    scenario = server.lay_out(source.scenario(server))
    with claim_folder(out, server.settings, learner.resolve):
        if finished := _read_saved(out, learner, server, scenario, display):
            return finished
        server.start()
        history = server.state.history
        tiers, warnings = server.describe_tiers()
        history.warn_once([*scenario.warnings, *warnings], display)
        _run_rounds(server, source, out, display, stopwatch, on_round)
        if len(scenario.scored_labels):
            write_held_out(out, scenario)
        server.write_model()
        if server.settings.calibrates:
            _review(out, learner, server, display)
        stopwatch.lap(history, "total")
        results = history.results(server.settings, scenario, tiers, server.describe_hardware())
        write_run_report(out, results)
        # Last, because it marks the run as finished.
        write_text(out / RESULTS_FILE, results.model_dump_json(indent=1) + "\n")
        return results


def _run_rounds(
    server: Server,
    source: ClientSource,
    out: Path,
    display: Display,
    stopwatch: "_Stopwatch",
    on_round: OnRound | None,
) -> None:
    """Run the rounds that remain. Each is logged and saved, and each task's last is scored."""
    history = server.state.history
    done = server.state.elapsed - history.first_round
    with (
        server.working(),
        source.connect(server) as transport,
        server.checkpoints() as save,
        round_log(out, history.first_round, done, server.settings.runtime.tensorboard) as log,
        display.progress("Round", done + server.rounds_left(), done) as advance,
    ):
        exchange = Exchange(transport, server.settings)
        stopwatch.lap(history, "setup")
        for record in server.rounds(exchange):
            if server.settings.calibrates and not server.rounds_left():
                calibrate_tiers(server, exchange, source.clients_score)
            record.figures["seconds"] = stopwatch.lap(history, "train")
            history.warn_once(record.warnings, display)
            if record.ends_task:
                _score_task(server, exchange, source.clients_score, display)
                record.figures |= history.latest_scores()
                stopwatch.lap(history, "evaluate")
            history.add_round(record)
            log(record)
            save()
            if on_round:  # after saving, so that an error in the user's code loses no round
                stopwatch.lap(history, "train")
                on_round(round_numbers(record))
                stopwatch.lap(history, "total")
            advance(_status(record, history))
    stopwatch.lap(history, "train")


def _score_task(server: Server, exchange: Exchange, clients_score: bool, display: Display) -> None:
    """Add the scores after a task to the history. An extension's last are set against its parent's."""
    state = server.state
    history = state.history

    def score(of_parent: bool) -> list[Score]:
        if clients_score:
            scores = score_on_clients(exchange, state, partial(server.model_payload, of_parent=of_parent))
            history.warn_once(exchange.record.warnings, display)
        else:
            scores = server.score(of_parent)
        scored = server.parent if of_parent and server.parent else state
        return [scores[tier] for tier in scored.history.shipped_tiers()]

    scores = score(of_parent=False)
    history.warn_once(server.score_warnings(scores), display)
    history.add_scores(scores)
    if history.inherited and state.task == len(history.tasks):
        history.compare_with_parent(score(of_parent=True), display)


def _review(out: Path, learner: Learner, server: Server, display: Display) -> None:
    """Tell of the classes and the photos that a person should look at."""
    history = server.state.history
    history.warn_once(filter(None, [few_images_note(history.classes, history.tiers[-1].images)]), display)

    def load(tier: int) -> LoadedTier:
        rule = learner.open_model(out / MODEL_FILE).tier(tier).rule
        return LoadedTier(history.classes, rule, partial(server.outputs, history.shipped_tiers()[tier]))

    if server.scenario.dataset:
        with server.working():
            review_run(out, server.scenario, list(server.settings.fleet.members().values()), load)
        display.note(f"{out / SUSPECTS_PAGE} shows the labels that look wrong, and the model's mistakes.")


def _read_saved(
    out: Path, learner: Learner, server: Server, scenario: Scenario, display: Display
) -> Results | None:
    """The results if `out` holds this run finished. Otherwise `server` reads any checkpoint."""

    def check_same_run(settings: Settings, saved: Results | History) -> None:
        check_same_settings(out, settings, server.settings, learner.resolve)
        if saved.data_fingerprint != scenario.fingerprint:
            origins = " or ".join(filter(None, (settings.data.source, settings.data.extends)))
            raise DrodError(
                f"{out} holds a run on other data: {origins} has changed since it began. "
                "Restore the data, or choose another --out."
            )
        for plugin, digest in server.plugin_digests.items():
            if saved.plugin_digests.get(plugin, digest) == digest:
                continue
            if isinstance(saved, Results) and plugin in settings.plugins:
                display.warn(f"The plugin {plugin} has changed since this run began.")
            else:
                raise MethodChanged(
                    f"{out} holds a run of an earlier definition of {plugin}. "
                    "Restore that, choose another --out, or delete the folder."
                )

    missing = [name for name in (RESULTS_FILE, MODEL_FILE, REPORT_FILE) if not (out / name).exists()]
    if not missing:
        results = read_results(out)
        check_same_run(results.config, results)
        display.note(f"{out} holds this run, finished.")
        return results
    if state := server.read_checkpoint():
        check_same_run(state.settings, state.history)
        display.note(f"Resuming {out} after round {state.elapsed - state.history.first_round}.")
    elif kept := [name for name in (RESULTS_FILE, MODEL_FILE) if name not in missing]:
        raise DrodError(
            f"{out} lacks {listing(missing)}, and has no checkpoint to write that from. "
            f"Training again would overwrite {listing(kept)}, so choose another --out."
        )
    return None


def _status(record: RoundRecord, history: History) -> str:
    status = f"Task {record.clock.task + 1}/{len(history.tasks)}"
    if record.loss is not None:
        status += f", loss {record.loss:.2f}"
    accuracy = history.mean_class_il()
    return status if accuracy is None else f"{status}, class-IL so far {accuracy:.1f}%"


class _Stopwatch:
    def __init__(self) -> None:
        self._last = time.perf_counter()

    def lap(self, history: History, part: str) -> float:
        """Add the seconds since the last lap to `part` and to the total, and return them."""
        now = time.perf_counter()
        seconds = now - self._last
        self._last = now
        for name in {"total", part}:
            history.seconds[name] += seconds
        return seconds
