"""Chooses the device that batches go to."""

import os

import torch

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
