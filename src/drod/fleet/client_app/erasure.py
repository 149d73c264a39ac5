"""`drod forget` on a client's folder. The client may be running, and tells its server at once if it is."""

from collections.abc import Collection
from contextlib import closing
from pathlib import Path

import numpy as np

from drod._utils.database import Database
from drod._utils.display import Display
from drod._utils.errors import DrodError
from drod.answers.review import delete_review
from drod.data.cache import forget_decoded
from drod.fleet.folders.reading import ClientFolder
from drod.inbox.database import database_files, open_database
from drod.inbox.record import Record
from drod.learners import learner_for
from drod.results.labels import counted
from drod.runs import MODEL_FILE, RUNS_FOLDER
from drod.runs.forgotten import Forgotten, GivenPhotos, add_forgotten, read_forgotten, read_given
from drod.runs.held_out import forget_held_out
from drod.settings import Settings


def forget_on_client(home: ClientFolder, paths: list[Path], now: bool, display: Display) -> Forgotten:
    folder = home.path
    settings = home.settings({})
    privacy = settings.privacy
    is_exact = learner_for(settings).KEEPS_SUMS and not privacy.adds_noise
    if now and not (is_exact and privacy.secure_aggregation):
        raise DrodError(
            "--now is for frozen encoders under secure aggregation alone. Here nothing waits for it."
        )
    given = read_given(paths, settings.data)
    in_model = _keep_for_subtraction(folder, settings, given, display)
    add_forgotten(folder, given.keys, is_urgent=now)
    forgotten = read_forgotten(folder)
    for place, path in enumerate(_latest_first(folder)):
        with closing(open_database(path, settings, display)) as database:
            record = _record(database, settings)
            record.forgotten = forgotten
            record.refresh()
            record.tidy()
            if place:  # of an earlier service, which would rebuild its totals if it came back
                record.table.drop(given.keys)
    erase_traces(folder, settings, given.keys, given)
    forget_decoded(given.images, given.signed)
    return Forgotten(len(given.keys), tuple(_outlook(folder, settings, in_model, now)), given.limits())


def erase_traces(
    folder: Path, settings: Settings, keys: Collection[bytes], given: GivenPhotos | None = None
) -> None:
    """Delete the photos of `keys` from the client's runs. `given` has them, if they are at hand."""
    if not keys:
        return
    if given:  # it may show them, and the next model brings a new one
        delete_review(folder)
    side = settings.data.image_size
    images = given.images if given else np.zeros((0, side, side, 3), np.uint8)
    learner_for(settings).forget_on_client(folder, list(keys), images)
    for place in (folder, *(folder / RUNS_FOLDER).glob("*/")):
        forget_held_out(place, set(keys), given.signed if given else np.zeros(0, np.uint64))


def _latest_first(folder: Path) -> list[Path]:
    return sorted(database_files(folder), key=lambda path: path.stat().st_mtime_ns, reverse=True)


def _record(database: Database, settings: Settings) -> Record:
    return Record(database, settings, learner_for(settings).KEEPS_SUMS, read=lambda path: None)


def _keep_for_subtraction(folder: Path, settings: Settings, given: GivenPhotos, display: Display) -> int:
    """Returns how many of the photos the service's model was trained on. Those must yet be subtracted."""
    if not (paths := _latest_first(folder)):
        return 0
    with closing(open_database(paths[0], settings, display)) as database:
        record = _record(database, settings)
        if record.is_exact and record.orders.inherited_batches:
            with learner_for(settings).open_client(folder, settings, display) as client:
                sent = client.sent_keys(record.orders.inherited_batches)
            record.inherit(record.among_inherited(given.keys, sent), {})
        places = record.model.places
        learnt = [(key, image) for key, image in zip(given.keys, given.images, strict=True) if key in places]
        learnt = [(key, image) for key, image in learnt if places[key].is_trained]
        for key, image in learnt if record.is_exact else ():
            if not record.entries[key].has_content:
                record.table.keep_pixels(key, image)
    return len(learnt)


def _outlook(folder: Path, settings: Settings, in_model: int, now: bool) -> list[str]:
    """What becomes of the model, and what is out of reach."""
    privacy = settings.privacy
    photos = f"The model has learnt {counted(in_model, 'photo')} of these."
    told = ["No run on this client will learn them again."]
    if not database_files(folder):
        if (folder / MODEL_FILE).exists():
            told.append(
                "The runs that have ended keep what they learnt. Only a new run, not an extension, is free."
            )
        return told
    if not in_model:
        told.append("The model in service was trained on none of them, as of the last contact.")
    elif not learner_for(settings).KEEPS_SUMS:
        told.append(
            f"{photos} Its weights and the kept versions keep traces of them, which only a rollback to "
            "before their batch, or a new service, removes."
        )
    elif privacy.adds_noise:
        told.append(
            f"{photos} Their noisy sums stay in it and in this client's stored replies, protected at ε = "
            f"{privacy.epsilon:g}, since taking a photo out would show it."
        )
    elif privacy.secure_aggregation and not now:
        told.append(
            f"{photos} They leave it, and the earlier versions are deleted, once a secure total hides them. "
            "Until then this client keeps their features, and drod fleet status shows the wait. With --now "
            "they leave at once, and the server learns their features and classes, and that they were this "
            "client's."
        )
    else:
        told.append(
            f"{photos} They leave it as soon as this client reaches its server, and the earlier versions are "
            "deleted. Until then this client keeps their features."
        )
    if now and in_model:
        told.append(
            "No total hides them, so the server learns their features and classes, and whose they were."
        )
    told.append("A client that is away keeps its model until it returns.")
    return told
