"""The hashes by which a rerun recognises its data. A change here makes every existing cache stale."""

from collections.abc import Mapping, Sequence

import msgpack
import xxhash

from gpucache.store.records import TurnLike, stored_turns
from gpucache.store.settings import digest

ROW_HASH_BYTES = 8


def example_content(turns: Sequence[TurnLike], images: Sequence[str | bytes], details: str = "") -> bytes:
    """What a row means, apart from its container and its schema. Without details, it is as in format 1."""
    meaning = [stored_turns(turns), images, details] if details else [stored_turns(turns), images]
    content: bytes = msgpack.packb(meaning, unicode_errors="surrogatepass")
    return content


def rejection_content(kind: str) -> bytes:
    """Without the detail, which may hold a line number."""
    content: bytes = msgpack.packb(kind, unicode_errors="surrogatepass")
    return content


def row_hash(content: bytes) -> bytes:
    return xxhash.xxh3_64_digest(content)


def image_hash(content: bytes) -> int:
    """Of the file as it was found, before any conversion."""
    return xxhash.xxh3_64_intdigest(content)


def numbering_hash(first_image: int, image_numbers: Sequence[Sequence[int]]) -> str:
    """Of which images a chunk's rows refer to."""
    return xxhash.xxh3_64_hexdigest(msgpack.packb([first_image, image_numbers]))


def columns_hash(columns: Sequence[bytes]) -> str:
    """Of what a chunk's records keep of their rows."""
    return xxhash.xxh3_64_hexdigest(msgpack.packb(columns))


def source_stamp(
    version: str,
    *,
    encoding: str | None,
    columns: Mapping[str, str],
    max_row_bytes: int,
    max_json_depth: int,
    max_images: int,
    media_dir: str | None,
    allow_urls: bool,
    prompt: str | None,
    response: str | None,
    ignore: Sequence[str],
    unanswered: bool,
) -> str:
    """Equal stamps mean that the same rows would be read, and their images sought in the same places."""
    reading: dict[str, object] = {
        "encoding": encoding,
        "columns": dict(columns),
        "storage_options": None,  # credentials change no row
        "max_row_bytes": max_row_bytes,
        "max_json_depth": max_json_depth,
        "max_images": max_images,
    }
    later = {"prompt": prompt, "response": response, "ignore": ignore, "unanswered": unanswered or None}
    reading.update((name, value) for name, value in later.items() if value not in (None, ()))
    return digest([version, reading, media_dir, allow_urls])
