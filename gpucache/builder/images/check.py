"""Checks an image by decoding it, and converts it if the backends would not decode it alike."""

import contextlib
import functools
import io
import struct
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from gpucache._numbers import Bytes
from gpucache.builder.images import jpeg
from gpucache.builder.job import ImagePolicy
from gpucache.decode.host_decoder import HostDecoder
from gpucache.decode.jobs import FIRST_TRANSPOSED, NO_SAMPLE, EncodedImage
from gpucache.errors import RowError
from gpucache.recipes.geometry import Geometry, Resize

# Not every format that Pillow knows: EPS, for one, is decoded by running a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM", "ICO")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_BULKY_PNG_CHUNKS = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
UNSUPPORTED, OUT_OF_MEMORY = "unsupported image", "out of memory"  # which another machine may not be
_ORIENTATION = 0x0112
_PNG_BIT_DEPTH = 24  # its place in the file


class StoredImage(NamedTuple):
    content: bytes
    height: int  # of `content`, before any rotation
    width: int
    orientation: int
    notes: tuple[str, ...] = ()

    @property
    def upright_size(self) -> tuple[int, int]:
        if self.orientation >= FIRST_TRANSPOSED:
            return self.width, self.height
        return self.height, self.width

    def to_decode(self, geometry: Geometry) -> EncodedImage:
        data = np.frombuffer(self.content, np.uint8)
        return EncodedImage(data, self.height, self.width, self.orientation, geometry, NO_SAMPLE)

    def resized(self, upright_size: tuple[int, int], decoder: HostDecoder) -> Bytes:
        """Four-byte pixels, still in the stored orientation."""
        image = self.to_decode(Geometry(resizes=(Resize(*upright_size),), tokens=()))
        pixels = np.empty((*image.view_sizes()[0], 4), np.uint8)
        decoder.decode(image, [pixels])
        return pixels


def check_image(content: bytes, policy: ImagePolicy) -> StoredImage:
    """The form in which to store an image. Raises RowError if it is not a whole picture."""
    try:
        stored = _plain_jpeg(content, policy) or _through_pillow(content, policy)
    except RowError:
        raise
    except Image.DecompressionBombError:
        raise _too_large("its size", policy) from None
    except UnidentifiedImageError:
        if content[4:8] == b"ftyp" and content[8:12] in _HEIC_BRANDS and "HEIF" not in _formats():
            raise RowError(UNSUPPORTED, "HEIC needs the extra `heic`: pip install pillow-heif") from None
        start = f"it begins with {content[:24]!r}" if content else "it is empty"
        raise RowError("undecodable image", f"not a known image format ({start})") from None
    except MemoryError:
        detail = "memory ran out while it was decoded; run the same command again with fewer --workers"
        raise RowError(OUT_OF_MEMORY, detail) from None
    except Exception as error:  # Pillow's plugins raise many kinds for damaged input
        raise RowError("undecodable image", str(error) or type(error).__name__) from None
    if policy.exif == "ignore" or stored.orientation == 1:
        return stored._replace(orientation=1)
    return stored._replace(notes=(*stored.notes, "images turned upright by EXIF"))


def _plain_jpeg(content: bytes, policy: ImagePolicy) -> StoredImage | None:
    if (header := jpeg.read_header(content)) is None:
        return None
    _require_size(header.height, header.width, policy)
    if not jpeg.decodes_alike_everywhere(content, header):
        return None
    orientation = 1
    if header.has_metadata:
        with _strict_pillow(policy), Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
            orientation = _orientation(image)
    return StoredImage(content, header.height, header.width, orientation)


def _through_pillow(content: bytes, policy: ImagePolicy) -> StoredImage:
    with _strict_pillow(policy):
        try:
            image = _load(content, policy)
        except ValueError:
            if not content.startswith(b"\x89PNG"):
                raise
            content = _without_text(content)  # Pillow refuses text that unpacks to more than 1 MB
            image = _load(content, policy)
        orientation = _orientation(image)
        animated = getattr(image, "is_animated", False) and image.format != "MPO"
        plain = image.format == "PNG" and content[_PNG_BIT_DEPTH] == 8 and image.mode in ("RGB", "L")
        if plain and not animated and not image.has_transparency_data:
            return StoredImage(content, image.height, image.width, orientation)
        flat, notes = _flatten(image)
    if animated:
        notes.append("animations reduced to their first frame")
    return StoredImage(
        encode_png(flat), flat.height, flat.width, orientation, (*notes, "images converted to PNG")
    )


def _load(content: bytes, policy: ImagePolicy) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=_formats())
    _require_size(image.height, image.width, policy)
    image.load()
    return image


def _flatten(image: Image.Image) -> tuple[Image.Image, list[str]]:
    """The picture in 8-bit RGB or grey, and what that took."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)
        if not np.isfinite(values).all():
            raise RowError("undecodable image", "some pixels are NaN or infinite; save it with 8 or 16 bits")
        white = max(_usual_white(image, float(values.max())), float(values.max()))
        levels = (values.clip(0) * (255 / white)).round().astype(np.uint8)
        if (clear := image.info.get("transparency")) is not None:
            levels[values == clear] = 255
        return Image.fromarray(levels), ["deep images scaled to 8 bits"]
    if image.has_transparency_data:
        ground = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(ground, image.convert("RGBA")).convert("RGB"), ["images put on white"]
    return image.convert("L" if image.mode in ("1", "L") else "RGB"), []


def _usual_white(image: Image.Image, brightest: float) -> float:
    if image.mode == "F":
        return 1.0
    # 32-bit integers have no agreed white, and are often only what NumPy made of 8-bit levels.
    has_no_scale = image.mode == "I" and image.format == "TIFF"
    return 255.0 if has_no_scale and brightest <= 255 else 65535.0


def encode_png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.info.clear()
    image.save(content, "PNG", compress_level=3)
    return content.getvalue()


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(_ORIENTATION)
    except Exception:  # broken metadata does not spoil the picture
        return 1
    return int(value) if value in range(1, 9) else 1  # type: ignore[arg-type]


def _without_text(png: bytes) -> bytes:
    """After 8 bytes of signature come chunks: 4 bytes of length, 4 of type, data, and 4 of checksum."""
    kept, at = [png[:8]], 8
    while at + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, at)
        end = at + 12 + length
        if kind not in _BULKY_PNG_CHUNKS:
            kept.append(png[at:end])
        at = end
    return b"".join(kept)


def _require_size(height: int, width: int, policy: ImagePolicy) -> None:
    if height * width > policy.max_image_pixels:
        raise _too_large(f"{width} x {height}", policy)


def _too_large(size: str, policy: ImagePolicy) -> RowError:
    return RowError(
        "image too large", f"{size} is over {policy.max_image_pixels:,} pixels (--max-image-pixels)"
    )


@functools.cache
def _formats() -> list[str]:
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextlib.contextmanager
def _strict_pillow(policy: ImagePolicy) -> Iterator[None]:
    """Our limit in place of Pillow's, and no leniency that the user's script may have switched on."""
    saved = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = policy.max_image_pixels, False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = saved
