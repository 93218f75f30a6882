"""A chunk: consecutive rows, which one worker turns into one pair of shards."""

import itertools
from dataclasses import dataclass, field

from gpucache._iterators import in_lists
from gpucache._numbers import Ints
from gpucache.builder.read.checks import Checks
from gpucache.builder.read.media import ImageFile
from gpucache.builder.read.packed_rows import FoundRow, PackedRows
from gpucache.errors import RowError
from gpucache.sources.example import Example
from gpucache.store.hashes import numbering_hash
from gpucache.store.parts import Lookups, Origin
from gpucache.store.stamps import ImageStamp, Stamps


@dataclass
class PackedChunk:
    """As the coordinator hands it out."""

    first_row: int  # among all rows of all sources, from 0
    first_image: int
    packed: list[PackedRows] = field(default_factory=list)
    image_numbers: list[Ints] = field(default_factory=list)  # for each of those, of every mention in turn
    details: Checks = Checks.NONE

    def __len__(self) -> int:
        return sum(rows.count for rows in self.packed)


class Chunk:
    """As its worker sees it."""

    def __init__(self, packed: PackedChunk, working_folder: str) -> None:
        self.first_row = packed.first_row
        self.first_image = packed.first_image
        self.rows: list[FoundRow] = []
        self.image_numbers: list[list[int]] = []  # for each row
        self.new_images: list[ImageFile] = []  # those that no earlier row names
        self.origins: list[Origin] = []
        self._lookups: dict[ImageStamp, None] = {}  # each once, in order
        self._used_working_folder = False
        for rows, numbers in zip(packed.packed, packed.image_numbers, strict=True):
            self._add(rows, numbers)
        self.row_hashes = b"".join(row.hash for row in self.rows)
        self.lookups = Lookups(
            Stamps.of(self._lookups), working_folder if self._used_working_folder else None
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def examples(self) -> list[Example | RowError]:
        return [row.example for row in self.rows]

    @property
    def numbering(self) -> str:
        return numbering_hash(self.first_image, self.image_numbers)

    @property
    def columns(self) -> list[bytes]:
        """For each row, packed; if it is rejected, the reason."""
        return [
            ascii(row.example.detail).encode() if isinstance(row.example, RowError) else row.columns
            for row in self.rows
        ]

    def _add(self, packed: PackedRows, image_numbers: Ints) -> None:
        rows = list(packed)
        numbers_by_row = in_lists(image_numbers.tolist(), [len(row.files) for row in rows])
        for row, numbers in zip(rows, numbers_by_row, strict=True):
            self.image_numbers.append(numbers)
            for file, number in zip(row.files, numbers, strict=True):
                self._note_image(file, number)
        self.rows += rows
        # Within a run of consecutive numbers, a row's number less its place stays the same.
        for _, run in itertools.groupby(enumerate(rows), lambda pair: pair[1].number - pair[0]):
            numbers = [row.number for _, row in run]
            self._note_origin(Origin(packed.source, first_row=numbers[0], rows=len(numbers)))

    def _note_image(self, file: ImageFile, number: int) -> None:
        is_new = number == self.first_image + len(self.new_images)
        if is_new:
            self.new_images.append(file)
        elif file.is_linked:
            self._lookups[ImageStamp(file.locations, file.size, file.version, hash=None, retry=False)] = None
        if file.missed:
            self._lookups[ImageStamp(file.missed, 0, "", hash=None, retry=True)] = None
        if file.used_working_folder:
            self._used_working_folder = True

    def _note_origin(self, origin: Origin) -> None:
        last = self.origins[-1] if self.origins else None
        if last and last.source == origin.source and origin.first_row == last.first_row + last.rows:
            self.origins[-1] = last._replace(rows=last.rows + origin.rows)
        else:
            self.origins.append(origin)
