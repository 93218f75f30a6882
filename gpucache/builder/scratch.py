"""The coordinator's tables, on disk so that its memory does not grow with the data."""

import sqlite3
from pathlib import Path

from gpucache.errors import RowError
from gpucache.store.files import new_path


def open_database(path: Path) -> sqlite3.Connection:
    """For tables that every run rebuilds, and that so need no journal."""
    database = sqlite3.connect(f"{path.as_uri()}?nolock=1", uri=True)
    database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;")
    return database


class Scratch:
    def __init__(self, folder: Path) -> None:
        self._path = new_path(folder, "scratch", "tmp")
        self._database = open_database(self._path)
        self._database.executescript(
            """
            PRAGMA cache_size = -16000;
            CREATE TABLE numbers (key BLOB PRIMARY KEY, number INTEGER) WITHOUT ROWID;
            CREATE TABLE failures (number INTEGER PRIMARY KEY, kind TEXT, detail BLOB);
            """
        )
        self.images = 0

    def number(self, key: bytes) -> int:
        """Images are numbered by first appearance."""
        inserted = self._database.execute("INSERT OR IGNORE INTO numbers VALUES (?, ?)", (key, self.images))
        if inserted.rowcount:
            self.images += 1
            return self.images - 1
        (number,) = self._database.execute("SELECT number FROM numbers WHERE key = ?", (key,)).fetchone()
        return int(number)

    def note_failure(self, number: int, kind: str, detail: str) -> None:
        encoded = detail.encode("utf-8", "surrogatepass")
        self._database.execute("INSERT INTO failures VALUES (?, ?, ?)", (number, kind, encoded))

    def failure(self, number: int) -> RowError:
        kind, detail = self._database.execute(
            "SELECT kind, detail FROM failures WHERE number = ?", (number,)
        ).fetchone()
        return RowError(kind, detail.decode("utf-8", "surrogatepass"))

    def close(self) -> None:
        self._database.close()
        self._path.unlink(missing_ok=True)
