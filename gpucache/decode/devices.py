"""Chooses the device and the backend, and hands tensors safely from a side stream to training's."""

import contextlib
import os
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import torch

from gpucache.decode.memory import HostMemory
from gpucache.errors import OptionError


def resolve_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise OptionError(f"device must be 'auto' or a torch device: {error}") from None
    if resolved.type != "cuda":
        return resolved
    if not torch.cuda.is_available():
        raise OptionError("device='cuda', but torch sees no GPU. Run `gpucache doctor`, or use device='cpu'.")
    if resolved.index is not None:
        return resolved
    # A launcher's ranks may not have chosen their GPUs yet.
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    return torch.device("cuda", torch.cuda.current_device() or max(0, local_rank))


def dali_installed() -> bool:
    return find_spec("nvidia") is not None and find_spec("nvidia.dali") is not None


def dali_install_command() -> str:
    major = (torch.version.cuda or "12").split(".")[0]
    return f"pip install nvidia-dali-cuda{major}0"


def automatic_backend(device: torch.device) -> tuple[str, str]:
    """The backend, and the reason for it."""
    if device.type != "cuda":
        return "cpu", f"the device is {device.type}"
    if not dali_installed():
        return "cpu", f"DALI is not installed ({dali_install_command()})"
    return "dali", f"DALI is installed and the device is {torch.cuda.get_device_name(device)}"


class Lane:
    """Where the loader's device work runs: a CUDA side stream, so that it overlaps the training step."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._memory = HostMemory()

    def free_spare_memory(self) -> None:
        self._memory = HostMemory()

    def active(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def staging(self, shape: tuple[int, ...]) -> torch.Tensor:
        """Host memory for uint8 pictures that `upload` can copy without waiting."""
        if self._stream is None:
            return self._memory.empty(shape, torch.uint8)
        return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self.device.type == "cpu":
            return self._memory.empty(shape, dtype)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._stream is None:
            return tensor.to(self.device)
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def mark(self) -> Any:
        """An event that follows all the work queued so far."""
        return None if self._stream is None else self._stream.record_event()

    def hand_over(self, tensors: Iterable[torch.Tensor], marks: Iterable[Any]) -> None:
        """Make the caller's stream wait for the work, and keep the memory until that stream is done."""
        if self._stream is not None:
            training = torch.cuda.current_stream(self.device)
            for mark in marks:
                training.wait_event(mark)
            for tensor in tensors:
                tensor.record_stream(training)
