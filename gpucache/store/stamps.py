"""How each image's file was found, by which a rerun tells whether it has changed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgpack


class ImageStamp(NamedTuple):
    locations: tuple[str, ...]
    size: int
    version: str
    hash: int | None  # of its content; None if it was not read
    retry: bool  # it was missing, or this machine could not read it, which can pass


@dataclass(frozen=True)
class Stamps:
    """Packed until they are needed, so that joining parts makes no Python object for each image."""

    packed: bytes

    @classmethod
    def of(cls, stamps: Iterable[ImageStamp]) -> "Stamps":
        stored = [(stamp.locations, stamp.size, stamp.version, stamp.hash, stamp.retry) for stamp in stamps]
        return cls(msgpack.packb(stored, unicode_errors="surrogatepass"))

    def __iter__(self) -> Iterator[ImageStamp]:
        stored = msgpack.unpackb(self.packed, use_list=False, unicode_errors="surrogatepass")
        for locations, size, version, hash, retry in stored:
            yield ImageStamp(locations=locations, size=size, version=version, hash=hash, retry=retry)
