"""Epochs as lists of IDs, and the check that they can be resumed anywhere."""

import itertools
import json

from gpucache import GpuCachedLoader


def ranks(dataset, world_size, **options):
    return [
        GpuCachedLoader(dataset, rank=rank, world_size=world_size, device="cpu", **options)
        for rank in range(world_size)
    ]


def steps(loaders):
    """Each step's IDs over all ranks, whose shapes must agree."""
    for batches in zip(*loaders, strict=True):
        assert len({batch["input_ids"].shape for batch in batches}) == 1
        yield [sample_id for batch in batches for sample_id in batch.sample_ids]


def epochs(dataset, count, **options):
    loaders = ranks(dataset, 1, **{"batch_size": 8, **options})
    return [list(itertools.chain(*steps(loaders))) for _ in range(count)]


def assert_resumes_at_every_step(dataset, rng, **options):
    """In the second epoch, each time on another number of ranks and with another batch size."""
    loaders = ranks(dataset, rng.randint(1, 3), batch_size=rng.randint(2, 4), **options)
    for loader in loaders:
        loader.set_epoch(1)
    taken = [(step, json.loads(json.dumps(loaders[0].state_dict()))) for step in steps(loaders)]
    for number, (_, state) in enumerate(taken[:-1]):
        resumed = ranks(dataset, rng.randint(1, 3), batch_size=rng.randint(1, 5), **options)
        for loader in resumed:
            loader.load_state_dict(state)
        rest = list(itertools.chain(*steps(resumed)))
        expected = [sample_id for step, _ in taken[number + 1 :] for sample_id in step]
        if options.get("pack") or options.get("group_by_length"):  # a step is dealt among the ranks
            rest, expected = sorted(rest), sorted(expected)
        assert rest == expected
