"""Which client gets each training image of a task."""

from collections.abc import Sequence

import numpy as np

from drod._utils.errors import DrodError, listing
from drod.data.dataset import Dataset, Integers
from drod.data.names import known_spellings, tidy
from drod.settings import Settings


def iid_owners(labels: Integers, clients: int, rng: np.random.Generator) -> Integers:
    """A client for each image [N], in turn and class by class, so that shares differ by one at most."""
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    owners = np.empty(len(labels), np.int64)
    owners[by_class] = rng.permutation(clients)[np.arange(len(labels)) % clients]
    return owners


def dirichlet_owners(labels: Integers, clients: int, alpha: float, rng: np.random.Generator) -> Integers:
    """Share out each class of images [N] by its own draw. A client may get none: nothing is redrawn."""
    owners = np.empty(len(labels), np.int64)
    for members in positions_of(labels, int(labels.max(initial=-1)) + 1):
        if len(members):
            edges = np.cumsum(rng.dirichlet(np.full(clients, alpha)))[:-1]
            # Evenly spaced points at a random offset round every share up or down without bias.
            points = (np.arange(len(members)) + rng.random()) / len(members)
            owners[rng.permutation(members)] = np.searchsorted(edges, points, side="right")
    return owners


def natural_owners(dataset: Dataset, settings: Settings) -> Integers:
    """The id of the client that the data names for each training image [N]."""
    if dataset.train.clients is None:
        raise DrodError(
            f"data.partition is natural, but {settings.data.source} names no clients. "
            "Use SITE/CLASS folders or a table with a client column, or set data.partition to iid."
        )
    ids = {tidy(name): client for client, name in enumerate(settings.fleet.members())}
    spelled = known_spellings(dataset.clients, ids)
    if strangers := [name for name in dataset.clients if spelled[name] not in ids]:
        raise DrodError(
            f"fleet.roster gives no tier for these clients of the data: {listing(strangers)}.\n"
            f'Give each a tier, as in --set "fleet.roster.{strangers[0]}=0".'
        )
    return np.array([ids[spelled[name]] for name in dataset.clients], np.int64)[dataset.train.clients]


def positions_of(values: Integers, count: int) -> list[Integers]:
    """For each number below `count`, where it occurs in `values` [N], in rising order."""
    order = np.argsort(values, kind="stable")
    edges = np.searchsorted(values[order], np.arange(count + 1)).tolist()
    return [order[edges[value] : edges[value + 1]] for value in range(count)]


def idle_clients_warning(shards: Sequence[Sequence[Integers]], names: Sequence[str]) -> str | None:
    empty = np.array([[len(shard) == 0 for shard in task] for task in shards])
    if not empty.any():
        return None
    idle = [names[client] for client in np.flatnonzero(empty.any(axis=0)).tolist()]
    never = f", {count} of them in every task" if (count := empty.all(axis=0).sum()) else ""
    return f"{len(idle)} of {len(names)} clients get no new images in some task{never}: {listing(idle)}."
