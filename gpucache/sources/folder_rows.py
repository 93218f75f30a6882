"""A folder of images, each with its caption in a `.txt` file of the same name."""

import codecs
import os
from collections.abc import Iterator

import xxhash

from gpucache.errors import RowError
from gpucache.sources.image_values import IMAGE_SUFFIXES
from gpucache.sources.source import ReadOptions, Row, Source


def walk(folder: str) -> Iterator[tuple[str, list[str]]]:
    """Each folder below `folder` with its file names, in a fixed order, without hidden files or caches."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_raise):
        real = os.path.realpath(parent)
        if real in seen or ".gpucache" in names:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield parent, sorted(name for name in names if not name.startswith("."))


def _raise(error: OSError) -> None:
    raise error


def captioned_images(folder: str) -> Iterator[tuple[str, str | None]]:
    """Each image's path, and its caption's if it has one."""
    for parent, names in walk(folder):
        captions = {name[: -len(".txt")]: name for name in names if name.lower().endswith(".txt")}
        for name in names:
            stem, suffix = os.path.splitext(name)
            if suffix.lower() in IMAGE_SUFFIXES:
                caption = captions.get(stem) or captions.get(name)
                yield os.path.join(parent, name), caption and os.path.join(parent, caption)


def caption_text(content: bytes, options: ReadOptions) -> str:
    encoding = options.encoding or "utf-8"
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = content.decode("ascii", "surrogateescape")  # rejected later, with the advice on encodings
    return text.lstrip("\ufeff").replace("\r\n", "\n").strip()


class CaptionFolderSource(Source):
    def __init__(self, name: str, options: ReadOptions) -> None:
        base = os.path.abspath(name)
        stamp = xxhash.xxh3_64()
        self._count = 0
        for image, caption in captioned_images(base):
            version = None
            if caption:
                status = os.stat(caption)
                version = status.st_size, status.st_mtime_ns
            stamp.update(ascii((image, version)).encode())
            self._count += 1
        super().__init__(name, base, options, size=self._count, stamp=stamp.hexdigest())

    def rows(self) -> Iterator[Row]:
        for number, (image, caption) in enumerate(captioned_images(self.base), 1):
            self.progress = min(1.0, number / self._count)
            yield self._row(os.path.relpath(image, self.base), caption)

    def _row(self, image: str, caption: str | None) -> Row:
        if caption is None:
            return RowError(
                "no caption", f"{image} has no .txt file beside it; write one or remove the image"
            )
        try:
            with open(caption, "rb") as stream:
                if os.fstat(stream.fileno()).st_size > self.options.max_row_bytes:
                    return self.options.row_too_long()
                return {"image": image, "caption": caption_text(stream.read(), self.options)}
        except OSError as error:
            return RowError(
                "no caption", f"{caption} cannot be read ({error.strerror}); check its permissions"
            )
