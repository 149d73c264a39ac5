"""The simulator: one dataset is partitioned among the clients, which all run in this process."""

import hashlib
import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import listing
from drod._utils.files import as_path
from drod.data import Scenario, announce, class_count, load_dataset, make_scenario
from drod.data.aliases import with_aliases
from drod.data.formats import as_first_release_read
from drod.data.names import letters
from drod.data.per_photo import load_per_photo
from drod.exchange.in_process import InProcess
from drod.exchange.transport import Transport
from drod.results.schema import RESULTS_FILE, Results
from drod.runs.driver import drive
from drod.runs.extension.scenario import after_earlier_tasks
from drod.runs.folder import check_holds_buffers, data_as_begun, is_from_first_release
from drod.runs.held_out import read_held_out, read_seen
from drod.runs.learner import Learner, Server, State
from drod.runs.round_log import OnRound
from drod.settings import Settings
from drod.settings.learners import data_as_used
from drod.settings.privacy_checks import check_groups
from drod.settings.stored import digest_as_stored

Connect = Callable[[Server], AbstractContextManager[Transport]]


def simulate(
    learner: Learner, settings: Settings, out: Path, display: Display, on_round: OnRound | None = None
) -> Results:
    check_holds_buffers(out)
    source = PartitionedData(settings, out, display, connect=_in_process)
    return drive(learner, settings, out, source, display, on_round)


def _in_process(server: Server) -> AbstractContextManager[Transport]:
    return nullcontext(InProcess(server.simulated_clients(), server.settings))


class PartitionedData:
    """The `ClientSource` of `drod run`, `extend`, `sweep` and `fleet local`, which have all the images."""

    update = None
    clients_score = False

    def __init__(self, settings: Settings, out: Path, display: Display, connect: Connect) -> None:
        # A secure total waits for all its clients, since they must agree on who is in it.
        self.holds_all_replies = settings.privacy.secure_aggregation
        self._out = out
        self._display = display
        self._connect = connect
        check_groups(settings)
        if settings.data.extends:
            check_holds_buffers(as_path(settings.data.extends))

    def class_count(self, settings: Settings) -> int:
        return class_count(data_as_begun(self._out, settings.data), self._display)

    def scenario(self, server: Server) -> Scenario:
        settings = server.settings
        parent = server.parent
        display = self._display
        data = data_as_begun(self._out, data_as_used(settings))
        known = learnt = parent.history.classes if parent else ()
        if is_from_first_release(self._out):
            data = as_first_release_read(data)
            learnt = ()  # it held images out of an extension as out of a first run
        aliases = parent.history.aliases if parent else {}
        held_out = read_held_out(as_path(data.extends)) if parent else None
        if settings.privacy.adds_noise:
            dataset = load_per_photo(data, (*settings.privacy.classes, *aliases), display)
        else:
            dataset = load_dataset(data, display, (*known, *aliases), (*learnt, *aliases))
        dataset = with_aliases(dataset, aliases)
        announce(dataset, data.source, display)
        scenario = make_scenario(dataset, settings, known)
        if data.scenario == "domain":
            display.note(f"The domains, in order: {listing(scenario.task_names)}.")
        if not parent:
            return scenario
        seen = read_seen(as_path(data.extends))
        if not seen and not set(known).isdisjoint(dataset.classes):
            display.warn(
                f"{data.extends} has no record of its training images. If some of them are among the new "
                "test images, the score is too high."
            )
        scenario = after_earlier_tasks(scenario, parent.history.tasks, held_out, seen)
        return self._as_extension(scenario, parent, as_path(data.extends))

    def connect(self, server: Server) -> AbstractContextManager[Transport]:
        return self._connect(server)

    def _as_extension(self, scenario: Scenario, parent: State, parent_folder: Path) -> Scenario:
        """Tell the user what is new, and make the fingerprint cover the parent too."""
        known = parent.history.classes
        added = scenario.classes[len(known) :]
        more = [known[label] for label in np.unique(scenario.labels) if label < len(known)]
        self._display.note(
            f"New classes: {listing(added) or 'none'}. More examples of: {listing(more) or 'none'}."
        )
        by_letters = {letters(name): name for name in known if letters(name)}
        warnings = [
            f"{name} becomes a new class beside {twin}. If they are one, spell them alike."
            for name in added
            if (twin := by_letters.get(letters(name)))
        ]
        parent_digest = digest_as_stored(json.loads((parent_folder / RESULTS_FILE).read_bytes())["config"])
        lineage = f"{parent.history.data_fingerprint} {parent_digest} {scenario.fingerprint}"
        fingerprint = hashlib.sha256(lineage.encode()).hexdigest()[:16]
        return replace(scenario, fingerprint=fingerprint, warnings=(*scenario.warnings, *warnings))
