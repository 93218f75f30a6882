import weakref

import numpy as np
import pytest

from gpucache.decode.resizers import PillowResizer, fastest_resizer
from gpucache.decode.workspace import Workspace


@pytest.fixture(params=[fastest_resizer(), PillowResizer])
def workspace(request):
    return Workspace(request.param, "bilinear")


def test_remembered_pictures_follow_the_memory_and_the_shape_of_their_block(workspace):
    memory, other_memory = np.zeros((2, 2 * 3 * 5 * 4), np.uint8)
    blocks = [memory.reshape(2, 3, 5, 4), memory.reshape(2, 5, 3, 4), other_memory.reshape(2, 3, 5, 4)]
    for level, block in enumerate(blocks * 2, start=1):
        grey = workspace.next_picture((8, 8))
        grey.pixels[:] = level
        pictures = workspace.pictures_in(block)
        for picture in pictures:
            workspace.resizer.resizing(grey.wrapped, None, picture.wrapped)()
        assert [picture.pixels.shape for picture in pictures] == [block.shape[1:]] * 2
        assert (block == level).all()


def test_remembered_pictures_do_not_keep_their_block(workspace):
    block = np.zeros((2, 3, 5, 4), np.uint8)
    pictures, kept = workspace.pictures_in(block), weakref.ref(block)
    assert workspace.pictures_in(block[:]) is pictures
    del block
    assert kept() is None
