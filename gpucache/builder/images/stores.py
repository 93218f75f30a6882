"""What each `--store` makes of a checked image."""

from typing import Protocol

from gpucache._numbers import Size
from gpucache.builder.images import fit, pixels
from gpucache.builder.images.check import StoredImage
from gpucache.decode.host_decoder import HostDecoder
from gpucache.recipes.geometry import Geometry


class Store(Protocol):
    def is_final(self, stored: StoredImage, upright_size: Size, geometry: Geometry) -> bool:
        """Whether `stored`, which was made of an original of `upright_size`, is as this store keeps it."""

    def convert(self, stored: StoredImage, geometry: Geometry, decoder: HostDecoder) -> StoredImage:
        """From an image that has lost nothing."""


class _Raw:
    def is_final(self, stored: StoredImage, upright_size: Size, geometry: Geometry) -> bool:
        return is_original(stored, upright_size)

    def convert(self, stored: StoredImage, geometry: Geometry, decoder: HostDecoder) -> StoredImage:
        return stored


class _Fit:
    def is_final(self, stored: StoredImage, upright_size: Size, geometry: Geometry) -> bool:
        has_its_size = stored.upright_size == fit.needed_size(upright_size, geometry)
        return has_its_size and pixels.NOTE not in stored.notes

    def convert(self, stored: StoredImage, geometry: Geometry, decoder: HostDecoder) -> StoredImage:
        return fit.shrink(stored, geometry, decoder)


class _Pixels:
    def is_final(self, stored: StoredImage, upright_size: Size, geometry: Geometry) -> bool:
        has_its_size = stored.upright_size == pixels.needed_size(upright_size, geometry)
        return has_its_size and pixels.NOTE in stored.notes

    def convert(self, stored: StoredImage, geometry: Geometry, decoder: HostDecoder) -> StoredImage:
        return pixels.convert(stored, geometry, decoder)


STORES: dict[str, Store] = {"raw": _Raw(), "fit": _Fit(), "pixels": _Pixels()}


def is_original(stored: StoredImage, upright_size: Size) -> bool:
    """As `--store raw` keeps it, so that any store can be made from it."""
    return stored.upright_size == upright_size and pixels.NOTE not in stored.notes
