"""WebDataset shards: consecutive members that share a name are one row."""

import posixpath
import tarfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gpucache.errors import DataError, RowError
from gpucache.sources.file_source import FileSource
from gpucache.sources.folder_rows import caption_text
from gpucache.sources.image_values import IMAGE_SUFFIXES
from gpucache.sources.json_rows import parse_row
from gpucache.sources.keys import is_field
from gpucache.sources.schemas import NO_SCHEMA
from gpucache.sources.source import Row

_TEXT_SUFFIXES = (".json", ".txt")
_MEDIA = {
    **dict.fromkeys((".mp4", ".avi", ".mov", ".mkv", ".webm"), "video"),
    **dict.fromkeys((".wav", ".mp3", ".flac", ".ogg"), "audio"),
}


class _Member(NamedTuple):
    name: str
    content: bytes | RowError

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1].lower()

    @property
    def key(self) -> str:
        folder, name = posixpath.split(self.name)
        return posixpath.join(folder, name.partition(".")[0])


class TarSource(FileSource):
    most_piece_bytes = 2 << 30

    def rows(self) -> Iterator[Row]:
        done = 0
        # By a hash of its name: whether a row had images, and whether it had text.
        earlier: dict[int, tuple[bool, bool]] = {}
        try:
            with (
                self.binary() as stream,
                tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader) as tar,
            ):
                for name, members in self._groups(tar):
                    done += 1
                    kinds = _has(members, IMAGE_SUFFIXES), _has(members, _TEXT_SUFFIXES)
                    if earlier.setdefault(hash(name), kinds) != kinds:
                        raise DataError(
                            f"{self.name}, row {done}: the members named {name}.* are not adjacent, so "
                            "images would be parted from their text. Make the tar again with --sort=name."
                        )
                    yield self._row(name, members)
        except tarfile.TarError as error:
            raise DataError(
                f"{self.name}, row {done + 1}: broken tar file ({error}). Copy it again."
            ) from None

    def _groups(self, tar: tarfile.TarFile) -> Iterator[tuple[str, list[_Member]]]:
        """Each row's name and members."""
        members: list[_Member] = []
        size = 0
        for header in _files(tar):
            member = _Member(header.name, b"")
            if members and _begins_another_row(member, members):
                yield _name_of(members), members
                members, size = [], 0
            size += header.size
            members.append(member._replace(content=self._content(tar, header, size)))
        if members:
            yield _name_of(members), members

    def _content(self, tar: tarfile.TarFile, header: tarfile.TarInfo, row_size: int) -> bytes | RowError:
        if row_size > self.options.max_row_bytes:
            return self.options.row_too_long()
        if not header.isfile() or (stream := tar.extractfile(header)) is None:
            return RowError("malformed row", f"{header.name} is a link; make the tar with --dereference")
        return stream.read()

    def _row(self, name: str, members: list[_Member]) -> Row:
        row: dict[str, Any] = {}
        texts, images = {}, []
        for member in members:
            if isinstance(member.content, RowError):
                return member.content
            if member.suffix in IMAGE_SUFFIXES:
                images.append(member.content)
            elif member.suffix in _MEDIA:
                row[_MEDIA[member.suffix]] = member.name
            elif member.suffix == ".json":
                fields = parse_row(caption_text(member.content, self.options), self.options)
                if isinstance(fields, RowError):
                    return RowError(fields.kind, f"{member.name}: {fields.detail}")
                if clashes := [key for key in fields if self._clashes(key, row, fields)]:
                    detail = f"{member.name} and another member of {name}.* both give {clashes[0]!r}"
                    return RowError("malformed row", f"{detail}; name them apart before the first dot")
                row = {**fields, **row}
            elif member.suffix == ".txt":
                # `0001.prompt.txt` holds the field `prompt`, and `0001.txt` the caption.
                texts[member.stem[len(name) + 1 :] or "caption"] = caption_text(member.content, self.options)
            else:
                self.notes[f"tar members ending in {member.suffix!r} were not read"] += 1
        row.update(texts)
        if not images:  # without a picture a lone text member is a document
            return {("text" if key == "caption" else key): value for key, value in row.items()}
        if not row:
            return RowError(NO_SCHEMA, f"{members[0].name} has no .txt or .json member next to it; add one")
        return {**row, "images": images}

    def _clashes(self, key: str, row: Mapping[str, Any], fields: Mapping[str, Any]) -> bool:
        return key in row and row[key] != fields[key] and is_field(key, self.options)


def _begins_another_row(member: _Member, members: list[_Member]) -> bool:
    """A name ends at its first dot, as for WebDataset. But `a.1.jpg` and `a.1.json` are a whole row."""
    if member.key != members[0].key:
        return True
    return member.stem != members[0].stem and _name_of(members) != member.key


def _name_of(members: list[_Member]) -> str:
    is_whole_row = _has(members, IMAGE_SUFFIXES) and _has(members, _TEXT_SUFFIXES)
    has_one_stem = all(member.stem == members[0].stem for member in members)
    return members[0].stem if is_whole_row and has_one_stem else members[0].key


def _has(members: list[_Member], suffixes: tuple[str, ...]) -> bool:
    return any(member.suffix in suffixes for member in members)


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
