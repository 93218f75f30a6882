"""The fast check of an ordinary JPEG: its header, and a real decode at an eighth of its size."""

import struct
from typing import NamedTuple

import simplejpeg

from gpucache.errors import RowError

_SEGMENT = struct.Struct(">xBH")  # the marker, and the length that follows it
_FRAME = struct.Struct(">xBxxBHH")  # the marker, bits a sample, height and width
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_METADATA, _START_OF_SCAN = 0xE1, 0xDA
_USUAL_SAMPLING = ("444", "422", "420", "440", "411", "Gray")
# Pillow passes these over, and paints the rest of the picture grey or garbled.
_DAMAGE = ("premature end of data segment", "bad Huffman code", "instead of RST")


class Header(NamedTuple):
    height: int
    width: int
    huffman: bool
    has_metadata: bool


def read_header(content: bytes) -> Header | None:
    """None for anything but a tidy JPEG. Asking Pillow would cost a tenth of the whole check."""
    if not content.startswith(b"\xff\xd8"):
        return None
    frame = b""
    has_metadata = False
    at = 2
    while at + 4 <= len(content) and content[at] == 0xFF:
        marker, length = _SEGMENT.unpack_from(content, at)
        if marker == _START_OF_SCAN and len(frame) == _FRAME.size:
            kind, bits, height, width = _FRAME.unpack(frame)
            return Header(
                height, width, huffman=kind in _HUFFMAN_FRAMES and bits == 8, has_metadata=has_metadata
            )
        if marker in _FRAME_MARKERS:
            frame = content[at : at + _FRAME.size]
        if marker == _METADATA:
            has_metadata = True
        at += 2 + length
    return None


def decodes_alike_everywhere(content: bytes, header: Header) -> bool:
    """False sends the file to Pillow, to be converted or rejected."""
    try:
        _, _, colours, sampling = simplejpeg.decode_jpeg_header(content)
        simplejpeg.decode_jpeg(
            content, "CMYK" if colours in ("CMYK", "YCCK") else "GRAY", min_height=1, min_width=1
        )
    except (ValueError, KeyError) as error:
        if any(sign in str(error) for sign in _DAMAGE):
            raise RowError("undecodable image", str(error)) from None
        return False
    return header.huffman and colours in ("YCbCr", "Gray") and sampling in _USUAL_SAMPLING
