"""This process's place among the ranks."""

import os

import torch.distributed

from gpucache.errors import OptionError, require_integers


def resolve_ranks(rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """Defaults come from torch.distributed, or from the launcher if the group has not been made yet."""
    require_integers(0, rank=rank)
    require_integers(1, world_size=world_size)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        own, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    else:
        own, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if rank is None and world_size not in (None, ranks):
        if world_size != 1:
            raise OptionError(f"world_size={world_size} is not this run's {ranks}, so rank must be given too")
        own = 0
    rank, world_size = own if rank is None else int(rank), int(world_size or ranks)
    if rank >= world_size:
        raise OptionError(f"rank must be below world_size, but is {rank} of {world_size}")
    return rank, world_size
