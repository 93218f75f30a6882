"""WebDataset shards: consecutive members that share a name up to its first dot are one row."""

import itertools
import posixpath
import tarfile
from collections.abc import Iterable, Iterator
from typing import Any

from gpucache.errors import DataError, RowError
from gpucache.sources.file_source import FileSource
from gpucache.sources.folder_rows import IMAGE_SUFFIXES, caption_text
from gpucache.sources.json_rows import parse_row
from gpucache.sources.source import Row

_MEDIA = {
    **dict.fromkeys((".mp4", ".avi", ".mov", ".mkv", ".webm"), "video"),
    **dict.fromkeys((".wav", ".mp3", ".flac", ".ogg"), "audio"),
}


class TarSource(FileSource):
    def rows(self) -> Iterator[Row]:
        done = 0
        try:
            with (
                self.binary() as stream,
                tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader) as tar,
            ):
                for key, members in itertools.groupby(_files(tar), _key):
                    yield self._row(tar, key, members)
                    done += 1
        except tarfile.TarError as error:
            raise DataError(
                f"{self.name}, row {done + 1}: broken tar file ({error}). Copy it again."
            ) from None

    def _row(self, tar: tarfile.TarFile, key: str, members: Iterable[tarfile.TarInfo]) -> Row:
        row: dict[str, Any] = {}
        images, size = [], 0
        for member in members:
            size += member.size
            if size > self.options.max_row_bytes:
                return self.options.row_too_long()
            if not member.isfile() or (stream := tar.extractfile(member)) is None:
                return RowError("malformed row", f"{member.name} is a link; make the tar with --dereference")
            suffix = posixpath.splitext(member.name)[1].lower()
            if suffix in IMAGE_SUFFIXES:
                images.append(stream.read())
            elif suffix in _MEDIA:
                row[_MEDIA[suffix]] = member.name
            elif suffix == ".json":
                fields = parse_row(caption_text(stream.read(), self.options), self.options)
                if isinstance(fields, RowError):
                    return RowError(fields.kind, f"{member.name}: {fields.detail}")
                row = {**fields, **row}
            elif suffix == ".txt":
                row[_field(member, key)] = caption_text(stream.read(), self.options)
        if images:
            return {**row, "images": images}
        # Without a picture a lone text member is a document.
        return {("text" if name == "caption" else name): value for name, value in row.items()}


class _StrictHeader(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        """tarfile takes a damaged or missing header for the archive's end, which would lose rows silently."""
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


def _files(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # or it keeps every header it has seen
        if not member.isdir() and not posixpath.basename(member.name).startswith("."):
            yield member


def _key(member: tarfile.TarInfo) -> str:
    folder, name = posixpath.split(member.name)
    return posixpath.join(folder, name.partition(".")[0])


def _field(member: tarfile.TarInfo, key: str) -> str:
    """`0001.prompt.txt` holds the field `prompt`, and `0001.txt` the caption."""
    if member.name == key + ".txt":
        return "caption"
    return member.name[len(key) + 1 : -len(".txt")]
