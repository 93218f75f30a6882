import pytest
import torch

from gpucache.decode.memory import HostMemory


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
