"""A stored image at full size through Pillow, for stock processors and as the plain reference."""

import io

from PIL import Image, JpegImagePlugin, PngImagePlugin

from gpucache._numbers import Bytes
from gpucache.decode.jobs import ACROSS, FIRST_TRANSPOSED, FLIPS, EncodedImage
from gpucache.store.planes import is_planes, planes_of


def is_jpeg(data: Bytes) -> bool:
    """A cache holds only JPEG, PNG and planes."""
    return data.item(0) == 0xFF


def open_stored(data: Bytes) -> Image.Image:
    """Not through `Image.open`, whose limit on pixels is not the one that the build applied."""
    if is_planes(data):
        return Image.merge("RGB", [Image.fromarray(plane) for plane in planes_of(data)])
    reader = JpegImagePlugin.JpegImageFile if is_jpeg(data) else PngImagePlugin.PngImageFile
    return reader(io.BytesIO(data.data))


def upright_picture(image: EncodedImage) -> Image.Image:
    picture = open_stored(image.data).convert("RGB")
    picture.info.clear()  # or a processor would apply the EXIF orientation a second time
    return turn_upright(picture, image.orientation)


def turn_upright(picture: Image.Image, orientation: int) -> Image.Image:
    if orientation >= FIRST_TRANSPOSED:
        picture = picture.transpose(Image.Transpose.TRANSPOSE)
    for axis in FLIPS[orientation]:
        picture = picture.transpose(
            Image.Transpose.FLIP_LEFT_RIGHT if axis == ACROSS else Image.Transpose.FLIP_TOP_BOTTOM
        )
    return picture
