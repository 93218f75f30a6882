"""The finishing stage against plain loops, with torch and with the compiled loop."""

import ctypes
import itertools
import math
import mmap
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from gpucache.decode.finish import Finisher
from gpucache.decode.jobs import EncodedImage
from gpucache.decode.layout import Run
from gpucache.decode.stream import SideStream
from gpucache.decode.views import LoosePictures
from gpucache.recipes.geometry import CLIP_MEAN, CLIP_STD, Pixels

CPU = torch.device("cpu")
UNTOUCHED = 99.0

layouts = st.builds(
    Pixels,
    cell=st.tuples(st.integers(1, 5), st.integers(1, 40)),
    mean=st.just(CLIP_MEAN),
    std=st.just(CLIP_STD),
    merge=st.integers(1, 2),
    frames=st.integers(1, 3),
    channels_last=st.booleans(),
)
# How a backend may hold (images, height, width, 3).
HOLDINGS = {
    "packed": lambda rgb: rgb,
    "four bytes": lambda rgb: torch.cat([rgb, rgb[..., :1]], dim=-1),
    "planes": lambda rgb: rgb.movedim(-1, 0).contiguous().movedim(0, -1),
    "loose": lambda rgb: LoosePictures([cropped_planes(picture) for picture in rgb.numpy()], SideStream(CPU)),
}


def cropped_planes(picture):
    return np.pad(picture.transpose(2, 0, 1), 1)[1:-1, 1:-1, 1:-1]


def turned(picture, orientation):
    image = Image.fromarray(picture)
    image.getexif()[0x0112] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


def cells_by_loops(picture, pixels):
    values = (picture / 255 - pixels.mean) / pixels.std
    (height, width), merge = pixels.cell, pixels.merge
    squares = itertools.product(
        range(0, values.shape[0], merge * height), range(0, values.shape[1], merge * width)
    )
    for (top, left), down, across in itertools.product(squares, range(merge), range(merge)):
        cell = values[top + down * height :, left + across * width :][:height, :width]
        frames = np.stack([cell] * pixels.frames)
        yield (frames if pixels.channels_last else frames.transpose(3, 0, 1, 2)).ravel()


def finished(pixels, pictures, orientation, dtype):
    """Between two cells that are not theirs."""
    cell_values = 3 * pixels.frames * pixels.cell[0] * pixels.cell[1]
    count = math.prod(pictures.shape[:3]) // math.prod(pixels.cell)
    canvas = torch.full((count + 2, cell_values), UNTOUCHED, dtype=dtype)
    image = EncodedImage(None, *pictures.shape[1:3], orientation, None, sample_id=0)
    finisher = Finisher(pixels, CPU)
    run = Run([image] * pictures.shape[0], first_cell=1, cells_each=count // pictures.shape[0])
    finisher.finish(run, [pictures], finisher.cells_of(canvas))
    assert (canvas[[0, -1]] == UNTOUCHED).all()
    return canvas[1:-1]


@given(
    pixels=layouts,
    grid=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3)),
    orientation=st.integers(1, 8),
    holding=st.sampled_from(list(HOLDINGS)),
)
def test_every_layout_gets_the_same_right_values_both_ways(compiled, pixels, grid, orientation, holding):
    images, bands, squares = grid
    size = [bands * pixels.merge * pixels.cell[0], squares * pixels.merge * pixels.cell[1]]
    stored_size = size[::-1] if orientation >= 5 else size
    rgb = np.random.default_rng(0).integers(0, 256, (images, *stored_size, 3), np.uint8)
    expected = [cell for picture in rgb for cell in cells_by_loops(turned(picture, orientation), pixels)]
    pictures = HOLDINGS[holding](torch.from_numpy(rgb))

    whole = finished(pixels, pictures, orientation, torch.float32)
    np.testing.assert_allclose(whole, expected, atol=1e-6)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        assert torch.equal(finished(pixels, pictures, orientation, dtype), whole.to(dtype))
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "gpucache.decode._normalise", None)
            assert torch.equal(finished(pixels, pictures, orientation, dtype), whole.to(dtype))


@pytest.mark.parametrize(
    "written_as", [list, lambda v: torch.tensor(v).view(1, 3, 1, 1), lambda v: np.array([[v]], np.uint8)]
)
def test_a_recipes_mean_and_std_may_be_any_three_numbers(written_as):
    pixels = Pixels(cell=(1, 1), mean=written_as([0, 1, 2]), std=written_as([1, 2, 4]))
    white = torch.full((1, 1, 1, 3), 255, dtype=torch.uint8)
    np.testing.assert_allclose(finished(pixels, white, 1, torch.float32), [[1, 0, -0.25]], atol=1e-6)


@pytest.mark.parametrize(
    "wrong",
    [
        {"pictures": [np.zeros((3, 4, 10), np.int8)]},
        {"pictures": [np.zeros((4, 4, 10), np.uint8)]},
        {"pictures": [np.zeros((3, 4, 10, 1), np.uint8)]},
        {"pictures": [np.zeros((1, 1, 3, 4, 10), np.uint8)]},
        {"pictures": [np.zeros((2, 3, 4, 10), np.uint8)]},
        {"pictures": [np.zeros((0, 3, 4, 10), np.uint8)]},
        {"pictures": [np.zeros((3, 5, 10), np.uint8)]},
        {"pictures": [np.zeros((3, 4, 11), np.uint8)]},
        {"pictures": [np.zeros((3, 2, 20), np.uint8)]},  # as many cells, but in no whole square
        {"pictures": [np.zeros((3, 4, 10), np.uint8)] * 2},
        {"pictures": []},
        {"merge": 0},
        {"factors": np.ones((2, 2), np.float32)},
        {"factors": np.ones((3, 1), np.float64)},
        {"factors": np.ones((3, 4), np.float32)[:, ::2]},
        {"cells": np.zeros((4, 3, 2, 2, 5), np.float16)},
        {"cells": np.zeros((4, 3, 2, 2, 5), "u1, f4")["f1"]},  # five bytes apart
        {"cells": np.zeros((4, 2, 2, 2, 5), np.float32)},
        {"cells": np.zeros((4, 3, 2, 0, 5), np.float32)},
        {"cells": np.zeros((4, 3, 2, 5), np.float32)},
        {"cells": np.broadcast_to(np.float32(0), (4, 3, 2, 2, 5))},
    ],
)
def test_the_compiled_loop_refuses_arrays_that_do_not_fit_together(compiled, wrong):
    right = {
        "pictures": [np.zeros((3, 4, 10), np.uint8)],
        "merge": 2,
        "factors": np.ones((3, 2), np.float32),
        "cells": np.zeros((4, 3, 2, 2, 5), np.float32),
    }
    with pytest.raises(ValueError, match=r"must|contiguous|read-only"):
        compiled(*{**right, **wrong}.values())
    assert not right["cells"].any()
    compiled(*right.values())
    assert (right["cells"] == 1).all()


def between_forbidden_pages(content, at_the_end):
    """A copy, which a read of one byte too many on that side would crash."""
    page, room = mmap.PAGESIZE, math.ceil(content.size / mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    start = page + room - content.size if at_the_end else page
    memory[start : start + content.size] = content
    return memory[start : start + content.size]


@pytest.mark.parametrize("cell", [(14, 14), (16, 16), (4, 4), (4, 5), (3, 8), (3, 6), (34, 34), (36, 36)])
@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("in_planes", [True, False])
def test_the_compiled_loop_stays_within_its_arrays_wherever_they_lie(compiled, cell, frames, in_planes):
    height, width = cell
    strides = (height * width, width, 1) if in_planes else (1, 4 * width, 4)
    size = 3 * height * width if in_planes else 4 * height * width - 1
    content = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    factors = np.array([[1, 0], [2, 1], [3, 2]], np.float32)
    for at_the_end, floats_before in itertools.product([False, True], range(1, 5)):
        picture = np.ndarray((3, *cell), np.uint8, between_forbidden_pages(content, at_the_end), 0, strides)
        canvas = np.full(floats_before + frames * picture.size + 1, UNTOUCHED, np.float32)
        cells = canvas[floats_before:-1].reshape(1, 3, frames, *cell)
        compiled([picture], 1, factors, cells)
        for channel, (scale, shift) in enumerate(factors):
            assert (cells[0, channel] == picture[channel] * scale + shift).all()
        assert canvas[floats_before - 1] == canvas[-1] == UNTOUCHED


def test_loose_pictures_are_uploaded_once_for_both_sides_of_a_pair(monkeypatch):
    monkeypatch.setitem(sys.modules, "gpucache.decode._normalise", None)
    stream, uploads = SideStream(CPU), []
    monkeypatch.setattr(stream, "upload", lambda tensor: uploads.append(tensor) or tensor)
    white = LoosePictures([np.full((3, 1, 1), 255, np.uint8)], stream)
    pixels = Pixels(cell=(1, 1), mean=(0, 0, 0), std=(1, 1, 1))
    for _side in range(2):
        assert finished(pixels, white, 1, torch.float32).tolist() == [[1, 1, 1]]
    assert len(uploads) == 1
