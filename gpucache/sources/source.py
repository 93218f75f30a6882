"""What every container provides: a named stream of rows, and how far it has got."""

import collections
import copy
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpucache.errors import RowError
from gpucache.sources.format_syntax import Format
from gpucache.sources.names import normalise

# A row that its container cannot parse is yielded as the error, so that it is counted and the rest go on.
Row = Mapping[str, Any] | RowError

PIECES_WANTED = 32  # of a file, unless they would be too small or too large
_MOST_IGNORED_KEYS = 1000


class Bounds(NamedTuple):
    """Of a piece of a source, in a unit that its container chooses."""

    start: int
    stop: int | None  # None for the source's end


WHOLE = Bounds(0, None)


def bounds_from(starts: Iterable[int]) -> list[Bounds]:
    edges: list[Any] = [*starts, None]
    return [Bounds(start, stop) for start, stop in itertools.pairwise(edges)]


class Naming(NamedTuple):
    """The options that say which keys are read, in a form that can be hashed."""

    columns: tuple[tuple[str, str], ...]
    ignored: frozenset[str]
    prompt: Format | None
    response: Format | None
    unanswered: bool

    @property
    def names_any_key(self) -> bool:
        return bool(self.columns or self.ignored or self.prompt or self.response)


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    encoding: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    prompt: Format | None = None
    response: Format | None = None
    ignore: tuple[str, ...] = ()
    unanswered: bool = False  # a row without an answer is a prompt, and no mistake
    wants_documents: bool = False  # so a text without its image is no mistake
    storage_options: Mapping[str, Any] = field(default_factory=dict)
    max_row_bytes: int = 64 << 20
    max_json_depth: int = 100
    max_images: int = 256

    @functools.cached_property
    def naming(self) -> Naming:
        ignored = frozenset(map(normalise, self.ignore))
        return Naming(tuple(self.columns.items()), ignored, self.prompt, self.response, self.unanswered)

    def row_too_long(self) -> RowError:
        return RowError("row too long", f"it is over {self.max_row_bytes:,} bytes; raise --max-row-bytes")

    def too_many_images(self, count: int) -> RowError:
        return RowError("too many images", f"{count} is over {self.max_images}; raise --max-images")


def has_more_bytes(text: str, most: int) -> bool:
    """In UTF-8, where a character has at most four."""
    return 4 * len(text) > most and len(text.encode("utf-8", "replace")) > most


class Source:
    """Subclasses implement `rows`, and keep `progress` up to date if they can.

    One that workers can read also implements `divide`, and its `rows` keeps within `bounds`. Each worker then
    reads a `piece`, and the source is to `absorb` these in their order.
    """

    def __init__(self, name: str, base: str, options: ReadOptions, *, size: int, stamp: str | None) -> None:
        self.name = name
        self.base = base  # the folder that its image paths are relative to
        self.options = options
        self.size = size
        self.stamp = stamp  # cheap to get, and changes when the content may have; None if nothing can tell
        self.repeatable = True  # whether earlier work on it may be reused
        self.own_error: BaseException | None = None  # what the user's code has raised, to be passed on
        self.remarks: list[str] = []  # for the summary, on how it was found
        self.bounds = WHOLE
        self.reset_counts()

    def reset_counts(self) -> None:
        self.progress = 0.0
        self.rows_read = 0
        self.lines_read = 0
        self.keys_seen: dict[str, Any] = {}  # by their normalised names, and only if columns are mapped
        self.ignored = collections.Counter[str]()  # how many rows had each key that no field reads
        self.notes = collections.Counter[str]()  # counts for the build's summary

    def rows(self) -> Iterator[Row]:
        raise NotImplementedError

    def restored(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """The row as it was before this container changed it, as far as that can be known."""
        return row

    def count_ignored(self, key: str, rows: int = 1) -> None:
        if key in self.ignored or len(self.ignored) < _MOST_IGNORED_KEYS:
            self.ignored[key] += rows

    def divide(self) -> list[Bounds]:
        """Into pieces that other processes can read, or into none."""
        return []

    def piece(self, bounds: Bounds) -> "Source":
        """It counts its rows and its lines from 1."""
        piece = copy.copy(self)
        piece.bounds = bounds
        piece.reset_counts()
        return piece

    def absorb(self, piece: "Source") -> None:
        """Count what was counted in the piece, as if it had been read here."""
        self.progress = max(self.progress, piece.progress)
        self.rows_read += piece.rows_read
        self.lines_read += piece.lines_read
        self.keys_seen.update(piece.keys_seen)
        self.notes.update(piece.notes)
        for key, rows in piece.ignored.items():
            self.count_ignored(key, rows)

    def require_unchanged(self) -> None:
        """Pieces fit together only if they are of the same content."""
