"""Turns arrays and PyTorch datasets into a source, without importing PyTorch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from drod._utils.display import Display
from drod._utils.errors import DrodError, listing
from drod._utils.files import make_folder
from drod.data.cache import require_room
from drod.data.catalog import require_few_enough
from drod.data.formats import arrays, stored
from drod.data.in_memory.examples import Examples, as_array
from drod.data.in_memory.values import Scale, find_scale
from drod.data.names import ROLES, Role, tidy


def store_data(
    data: Any,
    *,
    test: Any = None,
    clients: Any = None,
    tasks: Any = None,
    test_clients: Any = None,
    test_tasks: Any = None,
    class_names: Sequence[str] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    value_range: tuple[float, float] | None = None,
    display: Display | None = None,
) -> str:
    """Copy labelled images into drod's cache, and return a name that serves as `data` in every command.

    `data` and `test` are each a tuple (images, labels), a PyTorch `Dataset`, or a dictionary with one of
    those for each client. `clients` has a name for each image, or the indices of each client's images in a
    list or a dictionary; `tasks` is alike. `class_names` names numbered labels. `mean` and `std` undo a
    `Normalize`, and `value_range` gives the values of black and of white. The name depends on the content
    alone.
    """
    display, chosen = display or Display(), Scale.given(mean, std, value_range)
    if test is None and not (test_clients is None and test_tasks is None):
        raise DrodError("test_clients and test_tasks describe test, which is not given.")
    given: dict[Role, Any] = {"train": ("data", data, clients, tasks)}
    if test is not None:
        given["test"] = ("test", test, test_clients, test_tasks)
    parts = {role: _by_client(name, own, split) for role, (name, own, split, _) in given.items()}
    every = [examples for by_client in parts.values() for examples in by_client.values()]
    require_few_enough("data", sum(map(len, every)))

    names = None if class_names is None else arrays.texts(as_array(class_names), "class_names")
    if names and ("" in names or len(set(names)) < len(names)):
        raise DrodError("class_names has an empty or repeated name. Give each class its own.")
    shared = names or next((examples.class_names for examples in every if examples.class_names), [])
    samples = {role: [one for own in parts[role].values() for one in own.sample] for role in parts}
    scale = chosen or find_scale(list(samples.values()), display)
    make_folder(stored.folder())
    needed = sum(len(own) * own.sample[0].size for own in every if len(own))
    require_room(
        stored.folder(), needed, "The images", "Shrink them first, or set DROD_CACHE to a larger disk."
    )

    def rows(role: Role) -> Iterator[stored.Example]:
        (name, whole, split, by_task), first = given[role], 0
        count, prefix = sum(map(len, parts[role].values())), "test_" * (role == "test")
        owners = _memberships(split, whole, count, f"{prefix}clients")
        arrivals = _memberships(by_task, whole, count, f"{prefix}tasks")
        if unused := sum(not (one and other) for one, other in zip(owners, arrivals, strict=True)):
            display.warn(
                f"{unused:,} of the {count:,} images of {name} have no client or task, and are left out."
            )
        for client, examples in parts[role].items():
            for row, (image, label) in enumerate(examples.read(names or examples.class_names or shared)):
                pixels = scale.to_bytes(image, f"Image {row} of {examples.name}")
                for owner in owners[first + row]:
                    yield from ((pixels, label, client or owner, task) for task in arrivals[first + row])
            first += len(examples)

    order = [_name(key, "tasks") for key in tasks] if isinstance(tasks, Mapping) else []
    is_guessed = not chosen and any(one.dtype != np.uint8 for own in samples.values() for one in own)
    return stored.write({role: rows(role) for role in parts}, shared, order, is_guessed)


def _by_client(name: str, data: Any, clients: Any) -> dict[str, Examples]:
    """The examples of each client, or all of them under an empty name."""
    if not isinstance(data, Mapping):
        parts = {"": Examples(data, name)}
    elif not ROLES.keys().isdisjoint(data):
        raise DrodError(f"{name} has the splits {listing(data)}. Pass one as data and another as test.")
    elif clients is not None:
        raise DrodError(f"{name} is a dictionary of clients already, so leave their split out.")
    else:
        parts = {_name(key, name): Examples(own, f"{name}[{key!r}]") for key, own in data.items()}
        if len(parts) < len(data):
            raise DrodError(f"{name} names a client twice, in two spellings.")
    if not any(map(len, parts.values())):
        raise DrodError(f"{name} has no images.")
    return parts


def _memberships(split: Any, data: Any, count: int, name: str) -> list[list[str]]:
    """For each of `count` images, the clients or tasks that `split` puts it in. [""] if there is no split."""
    if split is None:
        return [[""]] * count
    if isinstance(split, str) or not hasattr(split, "__len__"):
        raise DrodError(
            f"{name} takes a name for each image, or lists of indices, and not {split!r}. "
            "To have drod divide the images, set fleet.clients or data.tasks in overrides."
        )
    if not isinstance(split, Mapping):
        first = next(iter(split), 0)
        if not (isinstance(first, set) or hasattr(first, "dataset") or as_array(first).ndim):
            if len(split) != count:
                raise DrodError(f"{name} has {len(split):,} entries for {count:,} images. Give one for each.")
            return [[one] for one in arrays.label_names(as_array(split), (), name)]
        split = dict(enumerate(split))
    members: list[list[str]] = [[] for _ in range(count)]
    for key, own in split.items():
        if hasattr(own, "dataset") and own.dataset is not data:
            raise DrodError(f"{name}[{key!r}] is a Subset of other data, so its indices would be wrong here.")
        rows = as_array(
            own.indices if hasattr(own, "dataset") else list(own) if isinstance(own, set) else own
        )
        is_whole = rows.ndim == 1 and rows.dtype.kind in "iuf" and (rows % 1 == 0).all()
        if not is_whole or not ((rows >= 0) & (rows < count)).all():
            raise DrodError(f"{name}[{key!r}] must be a list of indices from 0 to {count - 1:,}.")
        member = _name(key, name)
        for row in rows.astype(np.int64).tolist():
            members[row].append(member)
    return members


def _name(key: Any, of: str) -> str:
    if not (name := tidy(str(key))):
        raise DrodError(f"{of} has an empty name.")
    return name
