"""What both learners keep in a real client's folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from drod._utils.display import Display
from drod.answers.review import LoadedTier, delete_review
from drod.data import Scenario
from drod.exchange.messages import Plan
from drod.runs import RUNS_FOLDER
from drod.runs.client_data import ClientData
from drod.runs.forgotten import read_forgotten
from drod.runs.held_out import (
    LABELS_FILE,
    PIXELS_FILE,
    SEEN_FILE,
    are_not_among,
    has_held_out,
    write_held_out,
)
from drod.runs.review import review_run

NOISY_FOLDER = "noisy"
"""Holds a file for each noisy reply that may have to be repeated, named for its batch."""


REVIEW_FOLDER = "review"
"""Holds a list of files for each batch that waits for a person."""

PRIVATE_FOLDERS = (RUNS_FOLDER, "checkpoint")
"""Those with images, whose own writers do not make them private."""


def run_folder(client_folder: Path, run: str) -> Path:
    """Holds what the client keeps of one run."""
    return client_folder / RUNS_FOLDER / run


def begin_run(client_folder: Path, plan: Plan, data: ClientData, display: Display) -> Scenario:
    """The client's images by task. The held-out ones are stored, for the runs that extend this one."""
    folder = run_folder(client_folder, plan.run)
    earlier = (run_folder(client_folder, run) for run in plan.ancestors)
    scenario = data.scenario(plan, folder, next(filter(has_held_out, earlier), None))
    if forgotten := read_forgotten(client_folder):
        stays = are_not_among(scenario.images, forgotten)
        shards = tuple(tuple(rows[stays[rows]] for rows in task) for task in scenario.shards)
        held_out = scenario.held_out.part(are_not_among(scenario.scored_images, forgotten))
        scenario = replace(scenario, shards=shards).with_held_out(held_out)
    for warning in scenario.warnings:
        display.warn(warning)
    if len(scenario.scored_labels):
        write_held_out(folder, scenario)
    return scenario


@contextmanager
def saving_final_model(
    folder: Path, scenario: Scenario | None, installed: Callable[[], LoadedTier], display: Display
) -> Iterator[None]:
    """Surrounds the writing of a model to a client's `folder`, so that the other files there match it."""
    for name in (PIXELS_FILE, LABELS_FILE, SEEN_FILE):  # an earlier run's labels may mean other classes
        (folder / name).unlink(missing_ok=True)
    delete_review(folder)
    yield
    if scenario and len(scenario.scored_labels):
        write_held_out(folder, scenario)
    if scenario and scenario.dataset and (tier := installed()).rule.means is not None:
        review_run(folder, scenario, [0], lambda _: tier)
    display.note(f"The run is over. {folder} holds this client's final model, for predict and export.")
