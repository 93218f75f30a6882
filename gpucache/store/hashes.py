"""The hashes by which a rerun recognises its data. A change here makes every existing cache stale."""

from collections.abc import Mapping, Sequence

import msgpack
import xxhash

from gpucache.store.records import TurnLike, stored_turns
from gpucache.store.settings import digest

ROW_HASH_BYTES = 8


def example_content(turns: Sequence[TurnLike], images: Sequence[str | bytes]) -> bytes:
    """What a row means, apart from its container and its schema."""
    content: bytes = msgpack.packb([stored_turns(turns), images], unicode_errors="surrogatepass")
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
) -> str:
    """Equal stamps mean that the same rows would be read, and their images sought in the same places."""
    reading = {
        "encoding": encoding,
        "columns": dict(columns),
        "storage_options": None,  # credentials change no row
        "max_row_bytes": max_row_bytes,
        "max_json_depth": max_json_depth,
        "max_images": max_images,
    }
    return digest([version, reading, media_dir, allow_urls])
