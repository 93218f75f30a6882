"""Chooses the device that batches go to."""

import os
import warnings

import torch

from gpucache.decode.driver import why_the_gpu_is_unused
from gpucache.errors import OptionError


def resolve_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        warn_of_an_unused_gpu(to_silence="Pass device='cpu'")
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise OptionError(f"device must be 'auto' or a torch device: {error}") from None
    if resolved.type != "cuda":
        return resolved
    if not torch.cuda.is_available():
        cause = why_the_gpu_is_unused() or "run `gpucache doctor`"
        raise OptionError(f"device='cuda', but torch sees no GPU: {cause}. Or use device='cpu'.")
    if resolved.index is not None:
        return resolved
    # A launcher's ranks may not have chosen their GPUs yet.
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    return torch.device("cuda", torch.cuda.current_device() or max(0, local_rank))


def warn_of_an_unused_gpu(*, to_silence: str) -> None:
    if cause := why_the_gpu_is_unused():
        warnings.warn(
            f"This machine has an NVIDIA GPU, but torch cannot use it, so batches stay on the CPU: {cause}. "
            f"{to_silence} if the CPU is what you want.",
            stacklevel=1,
        )
