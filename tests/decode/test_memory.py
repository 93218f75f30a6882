import pytest
import simplejpeg
import torch

from gpucache import GpuCachedLoader
from gpucache.decode.memory import HostMemory
from tests.support.data import build, save_picture


def test_memory_that_nothing_refers_to_is_used_again():
    memory = HostMemory()
    memory.empty((4, 100), torch.float32).fill_(7)
    assert (memory.empty((3, 100), torch.float32) == 7).all()


@pytest.mark.parametrize(
    "keep", [lambda t: t, lambda t: t[1:, ::2], lambda t: t.numpy()[1], lambda t: torch.from_dlpack(t)]
)
def test_any_view_keeps_its_memory(keep):
    memory = HostMemory()
    kept = keep(memory.empty((4, 100), torch.float32).fill_(7))
    memory.empty((4, 100), torch.float32).fill_(0)
    assert (kept == 7).all()


@pytest.mark.parametrize("size", [1, 1000, 5_000_000])
def test_memory_starts_on_a_page(size):
    assert HostMemory().empty((size,), torch.float32).data_ptr() % 4096 == 0


@pytest.mark.parametrize("size", [(224, 224), (300, 500)], ids=["into the batch's pictures", "to be resized"])
def test_no_jpeg_line_begins_where_libjpeg_would_bypass_the_caches(tmp_path, monkeypatch, size):
    cache = build(
        tmp_path, [{"image": save_picture(tmp_path / "a.jpg", *size), "prompt": "p", "response": "r"}]
    )
    decode, line_starts = simplejpeg.decode_jpeg, []

    def note_and_decode(*arguments, buffer):
        line_starts.extend(line.ctypes.data for line in buffer)
        return decode(*arguments, buffer=buffer)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", note_and_decode)
    list(GpuCachedLoader(cache, batch_size=1, device="cpu", backend="cpu"))
    assert len(line_starts) == size[0]
    assert all(start % 32 for start in line_starts)
