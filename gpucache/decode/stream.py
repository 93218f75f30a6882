"""The loader's side of a device: where its work is queued, and how results reach the training stream."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from gpucache.decode.buffers import for_pictures
from gpucache.decode.memory import HostMemory

Event = Any  # a torch.cuda.Event, or None on a device that works synchronously


class SideStream:
    """A CUDA stream beside training's, so that the two overlap. On other devices, work is done at once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = _stream_of(device) if device.type == "cuda" else None
        # Apart, or pictures of many sizes would push the batches' few large buffers out.
        self._staging_memory, self._batch_memory = HostMemory(for_pictures), HostMemory()

    def bind_thread(self) -> None:
        """A new thread starts on GPU 0, and any call that goes by the current device opens a context."""
        if self._stream is not None:
            torch.cuda.set_device(self.device)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        # Leaving a stream selects the device that was current before, and CUDA 12 opens a context on it.
        # The device's own guard goes back without doing so.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def staging(self, shape: tuple[int, ...]) -> torch.Tensor:
        """Host memory for uint8 pictures that `upload` can copy without waiting."""
        if self._stream is None:
            return self._staging_memory.empty(shape, torch.uint8)
        return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self.device.type == "cpu":
            return self._batch_memory.empty(shape, dtype)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device == self.device:
            return tensor
        # Only host memory can be pinned, and a trainer may have moved the tensor already.
        if self._stream is None or not tensor.is_cpu:
            return tensor.to(self.device)
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def upload_tensors(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: self.upload(value) if isinstance(value, torch.Tensor) else value
            for key, value in values.items()
        }

    def record_event(self) -> Event:
        """An event that follows all the work queued so far."""
        return None if self._stream is None else self._stream.record_event()

    def hand_over(self, tensors: Iterable[torch.Tensor], events: Iterable[Event]) -> None:
        """Make the caller's stream wait for the events, and keep the memory until that stream is done."""
        if self._stream is None:
            return
        training = torch.cuda.current_stream(self.device)
        for event in events:
            training.wait_event(event)
        for tensor in tensors:
            tensor.record_stream(training)

    def free_spare_memory(self) -> None:
        self._staging_memory, self._batch_memory = HostMemory(for_pictures), HostMemory()


@functools.cache
def _stream_of(device: torch.device) -> "torch.cuda.Stream":
    """All loaders share it: torch reuses memory only on the stream that it was first used on."""
    return torch.cuda.Stream(device)
