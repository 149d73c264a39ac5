"""The order of the classes in the head, and their division into tasks."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from drod._utils.errors import DrodError, listing, suggestion
from drod._utils.seeds import generator
from drod.data.names import in_natural_order, tidy
from drod.settings import Settings

_NUMBER = re.compile(r"[0-9]+")
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d)?")

Tasks = tuple[tuple[int, ...], ...]
"""Each task's classes, as places in the head. Tasks that the data names may share classes."""


class TaskPlan(NamedTuple):
    classes: tuple[str, ...]
    """In the head's order, which is the order of first arrival."""
    tasks: Tasks
    """The new tasks, without those of a run being extended."""
    names: tuple[str, ...] = ()
    """The tasks' names, if the data names them."""


def plan_tasks(
    classes: Sequence[str],
    taught: Collection[str],
    named: Mapping[str, Collection[str]],
    settings: Settings,
    known: Sequence[str],
) -> TaskPlan:
    """Order `classes` for the head, and divide the `taught` ones into tasks.

    `named` has the classes of each task in order of arrival, if the data names tasks. The `known` classes of
    a run being extended keep their places.
    """
    order = order_classes(classes, settings, known)
    if not named:
        places = [place for place, name in enumerate(order) if name in taught]
        return TaskPlan(order, divide_classes(places, settings.data.tasks))
    arrival = {name: task for task, names in reversed(list(enumerate(named.values()))) for name in names}
    order = (*known, *sorted(order[len(known) :], key=lambda name: arrival.get(name, len(named))))
    place = {name: index for index, name in enumerate(order)}
    tasks = tuple(tuple(sorted(place[name] for name in names)) for names in named.values())
    return TaskPlan(order, tasks, tuple(named))


def order_classes(classes: Sequence[str], settings: Settings, known: Sequence[str] = ()) -> tuple[str, ...]:
    """The `known` classes as they are, and then the rest of `classes` in the order that the settings ask."""
    new = in_natural_order(set(classes) - set(known))
    shuffled = [new[place] for place in generator(settings.seed, "class order").permutation(len(new))]
    if settings.data.class_order == "shuffled":
        return (*known, *shuffled)
    listed = _resolve([tidy(name) for name in settings.data.class_order], classes, known)
    # An extended run inherits a list that was written before its new classes existed.
    if not known and (missing := in_natural_order(set(new) - set(listed))):
        raise DrodError(f"data.class_order leaves out {listing(missing)}. List every class once.")
    return tuple(dict.fromkeys([*known, *listed, *shuffled]))


def _resolve(listed: list[str], classes: Sequence[str], known: Sequence[str]) -> list[str]:
    if repeated := [name for name, count in Counter(listed).items() if count > 1]:
        raise DrodError(f"data.class_order repeats {listing(repeated)}. List every class once.")
    valid = {*classes, *known}
    # Papers publish their orders as label numbers, for datasets whose classes have names.
    if valid.isdisjoint(listed) and not any(name.isdecimal() for name in valid):
        numbered = {str(number): name for number, name in enumerate(known or classes)}
        if all(name in numbered for name in listed):
            return [numbered[name] for name in listed]
    for name in listed:
        if name not in valid:
            hint = suggestion(name, in_natural_order(valid))
            raise DrodError(f"data.class_order names {name}, which is not a class of this data. {hint}")
    return listed


def divide_classes(classes: Sequence[int], tasks: int | Sequence[int]) -> Tasks:
    """Cut `classes` into runs of the given sizes, or into `tasks` runs of which the first may be longer."""
    if isinstance(tasks, int):
        if tasks > len(classes):
            raise DrodError(
                f"data.tasks is {tasks}, but the data has only {len(classes)} classes to divide. "
                f"Set data.tasks to {len(classes)} or less."
            )
        size, longer = divmod(len(classes), tasks)
        tasks = [size + (task < longer) for task in range(tasks)]
    if sum(tasks) != len(classes):
        raise DrodError(
            f"data.tasks adds up to {sum(tasks)} classes, but the data has {len(classes)}. "
            "Give counts with that sum, or just the number of tasks."
        )
    return tuple(tuple(classes[start:end]) for start, end in pairwise(accumulate(tasks, initial=0)))


def task_order(names: Sequence[str]) -> tuple[str, ...]:
    as_listed = tuple(dict.fromkeys(names))
    return in_natural_order(as_listed) if have_plain_order(as_listed) else as_listed


def have_plain_order(tasks: Sequence[str]) -> bool:
    """Numbered or ISO-dated tasks have a plain order. Names such as `spring` or `1/2/24` have none."""
    if len({_NUMBER.sub("0", name) for name in tasks}) == 1:
        numbers_by_place = zip(*map(_NUMBER.findall, tasks), strict=True)
        if sum(len(set(numbers)) > 1 for numbers in numbers_by_place) <= 1:
            return True
    return all(_ISO_DATE.fullmatch(name) for name in tasks)
