"""Files for the time of a build, so that its memory does not grow with the data."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from gpucache.errors import RowError
from gpucache.store.files import OWN_NAME, new_path


@contextlib.contextmanager
def clean_scratch(folder: Path) -> Iterator[None]:
    """Deletes a killed build's scratch files, which may be large, and afterwards this one's."""

    def delete() -> None:
        for path in folder.glob("scratch-*.tmp"):
            if OWN_NAME.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    path.unlink()

    delete()
    try:
        yield
    finally:
        delete()


def open_database(path: Path) -> sqlite3.Connection:
    """For tables that every run rebuilds, and that so need no journal."""
    database = sqlite3.connect(f"{path.as_uri()}?nolock=1", uri=True)
    database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;")
    return database


class FailedImages:
    """Why each rejected image was, for the rows of later chunks that name it."""

    def __init__(self, folder: Path) -> None:
        self._path = new_path(folder, "scratch", "tmp")
        self._database = open_database(self._path)
        self._database.executescript(
            "CREATE TABLE failures (number INTEGER PRIMARY KEY, kind TEXT, detail BLOB)"
        )

    def note(self, number: int, kind: str, detail: str) -> None:
        encoded = detail.encode("utf-8", "surrogatepass")
        self._database.execute("INSERT INTO failures VALUES (?, ?, ?)", (number, kind, encoded))

    def reason(self, number: int) -> RowError:
        kind, detail = self._database.execute(
            "SELECT kind, detail FROM failures WHERE number = ?", (number,)
        ).fetchone()
        return RowError(kind, detail.decode("utf-8", "surrogatepass"))

    def close(self) -> None:
        self._database.close()
        self._path.unlink(missing_ok=True)
