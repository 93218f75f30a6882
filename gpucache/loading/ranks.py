"""This process's place among the ranks."""

import os

import torch.distributed

from gpucache.errors import OptionError, require_integers


def resolve_ranks(rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """Defaults come from torch.distributed, or from the launcher if the group has not been made yet."""
    require_integers(0, rank=rank)
    require_integers(1, world_size=world_size)
    run_rank, run_size = _place_in_the_run()
    world_size = run_size if world_size is None else int(world_size)
    if rank is not None:
        rank = int(rank)
    elif world_size == run_size:
        rank = run_rank
    elif world_size == 1:
        rank = 0
    else:
        raise OptionError(f"world_size={world_size} is not this run's {run_size}, so rank must be given too")
    if rank >= world_size:
        raise OptionError(f"rank must be below world_size, but is {rank} of {world_size}")
    return rank, world_size


def _place_in_the_run() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
