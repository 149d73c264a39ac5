"""From what each client holds, by name, to the run's classes and tasks."""

from collections.abc import Sequence
from typing import NamedTuple

from drod._utils.errors import DrodError
from drod.data.catalog import MAX_CLASSES
from drod.data.names import distinct_spellings, tidy
from drod.data.stream import Tasks
from drod.data.tasks import divide_classes, order_classes, task_order
from drod.fleet.wire import Census
from drod.settings import Settings


class Agreement(NamedTuple):
    classes: tuple[str, ...]
    tasks: Tasks
    """The new ones alone."""
    task_names: tuple[str, ...]


def agree(censuses: Sequence[Census], settings: Settings, known: tuple[str, ...]) -> Agreement:
    """The `known` classes of a run being extended keep their places in the head.

    A class that `data.class_order` lists is taught even if no client has it yet, so a late one can bring it.
    """
    order = settings.data.class_order
    taught = set() if order == "shuffled" else {tidy(name) for name in order} - set(known)
    named: dict[str, set[str]] = {}
    # The fullest list of tasks is the best guide to their order.
    for census in sorted(censuses, key=lambda census: -len(census.tasks)):
        spelled = distinct_spellings({*census.classes}.union(*census.tasks.values()), {*known, *taught})
        taught |= set(spelled.values())
        for task, names in census.tasks.items():
            named.setdefault(task, set()).update(spelled[name] for name in names)
    if not 0 < len(taught) <= MAX_CLASSES:
        raise DrodError(
            f"The clients hold {len(taught):,} classes, and a run takes 1 to {MAX_CLASSES:,}. "
            "Check their --data."
        )

    classes = order_classes(sorted(taught), settings, known)
    if not named:
        places = [place for place, name in enumerate(classes) if name in taught]
        return Agreement(classes, divide_classes(places, settings.data.tasks), ())

    task_names = task_order(list(named))
    named[task_names[-1]] |= taught.difference(*named.values())
    arrival = {name: task for task, title in reversed(list(enumerate(task_names))) for name in named[title]}
    classes = (*known, *sorted(classes[len(known) :], key=arrival.__getitem__))
    place = {name: index for index, name in enumerate(classes)}
    tasks = tuple(tuple(sorted(place[name] for name in named[title])) for title in task_names)
    return Agreement(classes, tasks, task_names)
