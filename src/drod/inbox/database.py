"""The SQLite file of a watching client's record, and its earlier format."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from drod._utils.database import Database
from drod._utils.display import Display
from drod._utils.files import move_into_place, require_format
from drod.data.digests import is_for_calibration
from drod.inbox.batches import INHERITED, Batch, Change, Place
from drod.settings import Settings
from drod.settings.privacy_checks import basis_of_noise

DATABASE_FORMAT = 2
WATCH_FOLDER = "watch"

_SINCE_FORMAT_1 = (
    # The folder as last seen. A key is null if the file cannot be read.
    "CREATE TABLE files (path BLOB PRIMARY KEY, stamp TEXT, label TEXT, split TEXT, key BLOB, since REAL)",
    "CREATE INDEX files_by_key ON files (key)",
    "CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT)",
)
_SINCE_FORMAT_2 = (
    """CREATE TABLE photos (
        key BLOB PRIMARY KEY, label TEXT, is_held_out INTEGER, is_deleted INTEGER DEFAULT 0,
        is_usable INTEGER DEFAULT 1, signature BLOB
    )""",
    "CREATE TABLE contents (key BLOB PRIMARY KEY, features BLOB, pixels BLOB)",
    "CREATE TABLE batches (id TEXT PRIMARY KEY, content BLOB)",
)


def database_files(client_folder: Path) -> list[Path]:
    return sorted((client_folder / WATCH_FOLDER).glob("*.sqlite"))


def open_for_service(client_folder: Path, service: str, settings: Settings, display: Display) -> Database:
    """Under `privacy.epsilon` all services share one record, so a new one gets the stored replies again."""
    path = client_folder / WATCH_FOLDER / f"{service}.sqlite"
    if not settings.privacy.adds_noise:
        return open_database(path, settings, display)
    shared = path.with_stem(f"noisy-{basis_of_noise(settings)}")
    if path.exists():
        if shared.exists():  # a later service has taken the name
            return open_database(path, settings, display)
        open_database(path, settings, display).close()
        move_into_place(path, shared)
    return open_database(shared, settings, display)


def open_database(path: Path, settings: Settings, display: Display) -> Database:
    database = Database(path, display)
    if (found := _format_of(database)) > DATABASE_FORMAT:
        require_format(path, found, DATABASE_FORMAT)
    if found == 0:
        database.execute("PRAGMA auto_vacuum = FULL")
    if found < DATABASE_FORMAT:
        with database.transaction():
            _upgrade(database, settings.privacy.adds_noise)
    return database


def keys_with_noise(client_folder: Path, settings: Settings, display: Display) -> Iterator[bytes]:
    """The photos that this client has sent with noise under `--watch`, to any service."""
    for path in database_files(client_folder):
        with closing(open_database(path, settings, display)) as database:
            for batch in read_batches(database):
                if batch.has_noise:
                    yield from (change.key for change in batch.changes if change.is_trained)


def read_batches(database: Database) -> list[Batch]:
    return [Batch.from_bytes(content) for (content,) in database.execute("SELECT content FROM batches")]


def write_batch(database: Database, batch: Batch) -> None:
    database.execute("INSERT OR REPLACE INTO batches VALUES (?, ?)", (batch.id, batch.to_bytes()))


def read_note(database: Database, name: str) -> str:
    found = database.execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
    return str(found[0]) if found else ""


def write_note(database: Database, name: str, value: str) -> None:
    if value != read_note(database, name):
        database.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", (name, value))


def _format_of(database: Database) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _upgrade(database: Database, adds_noise: bool) -> None:
    match _format_of(database):  # read again, since another process may have done it meanwhile
        case 0:
            for statement in (*_SINCE_FORMAT_1, *_SINCE_FORMAT_2):
                database.execute(statement)
        case 1:
            _from_format_1(database, adds_noise)
    database.execute(f"PRAGMA user_version = {DATABASE_FORMAT}")


def _from_format_1(database: Database, adds_noise: bool) -> None:
    """That had a row for each photo in each batch, and knew a batch by its number."""
    tables = ("contents", "photos", "batches")
    for table in tables:
        database.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    for statement in _SINCE_FORMAT_2:
        database.execute(statement)
    query = "SELECT number, state FROM old_batches ORDER BY state IN ('learnt', 'settled'), number"
    for number, state in database.execute(query).fetchall():
        own = "FROM old_photos LEFT JOIN old_contents USING (id) WHERE batch = ?"
        database.execute(
            f"INSERT OR REPLACE INTO photos SELECT key, label, is_held_out, is_deleted, 1, signature {own}",
            (number,),
        )
        database.execute(
            f"""INSERT OR REPLACE INTO contents SELECT key, features, pixels {own}
            AND COALESCE(features, pixels) IS NOT NULL""",
            (number,),
        )
        changes = [
            Change(key, None, new_place(key, label, is_held_out))
            for key, label, is_held_out in database.execute(
                f"SELECT key, label, is_held_out {own}", (number,)
            )
        ]
        name = f"{database.path.stem}-{number}" if number else INHERITED
        batch = Batch(name, name, 0, changes, number=number, is_settled=state == "settled")
        batch.state = "learnt" if state == "settled" else state
        was_sent = state != "sealed" or bool(read_note(database, f"sent {number}"))
        batch.has_noise = adds_noise and was_sent
        write_batch(database, batch)
    for table in tables:
        database.execute(f"DROP TABLE old_{table}")


def new_place(key: bytes, label: str, is_held_out: bool) -> Place:
    """Where a new photo goes."""
    return Place(label, "held out" if is_held_out else "calibration" if is_for_calibration(key) else "fit")
