"""A watching client's record, in SQLite. Each change is one transaction, so a kill leaves all or nothing."""

import sqlite3
from pathlib import Path

from drod._utils.files import require_format

DATABASE_FORMAT = 1
WATCH_FOLDER = "watch"

_TABLES = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
-- The folder as last seen. A key is the hash of a photo's pixels, and is null if they cannot be read.
CREATE TABLE files (path BLOB PRIMARY KEY, stamp TEXT, label TEXT, split TEXT, key BLOB, since REAL);
CREATE INDEX files_by_key ON files (key);
-- A state is one of `BatchState`, or else 'sealed', until the server says what came of it.
CREATE TABLE batches (number INTEGER PRIMARY KEY, state TEXT);
-- `is_deleted` marks a photo whose file was deleted after it was learnt, which is no correction.
CREATE TABLE photos (
    id INTEGER PRIMARY KEY, batch INTEGER, key BLOB, label TEXT, is_held_out INTEGER, is_deleted INTEGER,
    signature BLOB,
    UNIQUE (key, batch)
);
CREATE INDEX photos_by_batch ON photos (batch);
CREATE TABLE contents (
    id INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE, features BLOB, pixels BLOB
);
CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT);
PRAGMA user_version = {DATABASE_FORMAT};
COMMIT;
"""


def database_file(client_folder: Path, service: str) -> Path:
    return client_folder / WATCH_FOLDER / f"{service}.sqlite"


def open_database(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(exist_ok=True)
    database = sqlite3.connect(path)
    if found := database.execute("PRAGMA user_version").fetchone()[0]:
        require_format(path, found, DATABASE_FORMAT)
    else:
        database.executescript(_TABLES)
    database.execute("PRAGMA foreign_keys = ON")
    return database


def read_note(database: sqlite3.Connection, name: str) -> str:
    found = database.execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
    return str(found[0]) if found else ""


def write_note(database: sqlite3.Connection, name: str, value: str) -> None:
    database.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", (name, value))
