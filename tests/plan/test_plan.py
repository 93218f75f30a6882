"""The plan's guarantees, over sizes, world sizes and options. Windows are made small, to have many."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpucache.plan import order
from gpucache.plan.order import Order
from gpucache.plan.permutation import derive_key, permute
from gpucache.plan.population import IN_ORDER, Listed, Shuffle
from gpucache.plan.selection import Selection
from gpucache.plan.sequences import Costs
from gpucache.plan.split import in_validation
from gpucache.plan.steps import Plan

CAPACITY, DUMMY = 100, 6
ways = st.sampled_from([{}, {"shuffle": IN_ORDER}, {"group_by_length": True}, {"pack_length": CAPACITY}])
shapes = st.tuples(st.integers(1, 6), st.integers(1, 5))


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(order, "WINDOW", 37)
    monkeypatch.setattr(order, "PLAIN_WINDOW", 16)


def costs_of(count):
    rng = np.random.default_rng(count)
    lengths = rng.integers(2, CAPACITY + 1, count)
    return Costs(lengths, 0 * lengths, rng.integers(1, lengths), rng.choice([0, 0, 4, 40], count))


def plan_of(costs, shape, way, **options):
    batch_size, world_size = shape
    ordering = Order(population=Listed(costs), **way)
    return Plan(order=ordering, batch_size=batch_size, world_size=world_size, **options)


def all_ranks(plan, position):
    return list(zip(*(plan.steps(position, rank) for rank in range(plan.world_size)), strict=True))


def real(steps):
    return [int(sample) for step in steps for row in step.sequences[: step.real_sequences] for sample in row]


def plain(steps):
    return [
        [step._replace(sequences=[row.tolist() for row in step.sequences]) for step in ranks]
        for ranks in steps
    ]


@pytest.mark.parametrize(
    "count", sorted({max(1, 2**power + offset) for power in range(17) for offset in (-1, 0, 1)})
)
def test_a_permutation_loses_nothing_around_powers_of_two(count):
    shuffled = permute(np.arange(count), count, derive_key(count))
    assert np.array_equal(np.sort(shuffled), np.arange(count))
    assert permute(np.array([count - 1]), count, derive_key(count)) == shuffled[-1]


def test_one_order_is_pinned():
    assert permute(np.arange(10), 10, derive_key(0, "samples", 0)).tolist() == [5, 9, 8, 3, 0, 1, 7, 2, 4, 6]
    assert permute(np.arange(3), 10**11, derive_key(7, "samples", 3)).tolist() == [
        46713685262,
        29477373132,
        4630713004,
    ]


@pytest.mark.parametrize("count", [5, 300])
def test_every_sample_is_as_likely_in_every_place(count):
    firsts = np.array([permute(np.arange(2), count, derive_key(seed)) for seed in range(3000)])
    for values in (firsts[:, 0], (firsts[:, 1] - firsts[:, 0]) % count - 1):
        observed = np.bincount(values)
        chi_squared = ((observed - observed.mean()) ** 2 / observed.mean()).sum()
        assert chi_squared < count + 5 * (2 * count) ** 0.5


def test_seed_and_epoch_do_not_stand_in_for_each_other():
    orders = [
        plan_of(costs_of(50), (1, 1), {"shuffle": Shuffle(seed)}).order.sequences(epoch, 0, 1).sample_ids
        for seed, epoch in [(0, 1), (1, 0)]
    ]
    assert not np.array_equal(*orders)


@given(st.integers(1, 150), shapes, ways, st.booleans())
def test_ranks_agree_and_see_each_sample_once(small_windows, count, shape, way, drop_last):
    costs = costs_of(count)
    plan = plan_of(costs, shape, way, drop_last=drop_last, dummy_length=DUMMY)
    steps = all_ranks(plan, plan.start(3))
    assert len(steps) == plan.count_steps(3)
    seen = [sample for ranks in steps for sample in real(ranks)]
    assert len(set(seen)) == len(seen)
    assert drop_last or len(seen) == count
    for number, ranks in enumerate(steps):
        assert len({(len(step.sequences), step.length, step.num_tokens, step.after) for step in ranks}) == 1
        full = drop_last or number < len(steps) - 1
        total = costs.supervised[real(ranks)].sum()
        for step in ranks:
            lengths = [costs.length[row].sum() for row in step.sequences]
            assert 0 < max(lengths) <= min(step.length, CAPACITY)
            assert not full or step.real_sequences == shape[0]
            assert step.needs_dummy == (costs.cells[np.concatenate(step.sequences)].sum() == 0)
            assert not step.needs_dummy or min(lengths) + DUMMY <= step.length
            assert step.num_tokens == total
            assert step.loss_weight == shape[1] * costs.supervised[real([step])].sum() / total


@given(st.integers(1, 90), shapes, ways)
def test_resuming_at_every_step_gives_the_same_tail(small_windows, count, shape, way):
    plan = plan_of(costs_of(count), shape, way)
    steps = all_ranks(plan, plan.start(1))
    for done, ranks in enumerate(steps, 1):
        assert plain(all_ranks(plan, ranks[0].after)) == plain(steps[done:])


@given(
    st.integers(1, 200), st.lists(st.tuples(shapes, st.integers(0, 4)), min_size=1, max_size=5), shapes, ways
)
def test_after_changes_of_shape_the_rest_is_exactly_the_unseen(small_windows, count, legs, last, way):
    costs, seen = costs_of(count), []
    position = plan_of(costs, legs[0][0], way).start(0)
    for shape, length in [*legs, (last, None)]:
        for ranks in all_ranks(plan_of(costs, shape, way), position)[:length]:
            seen, position = seen + real(ranks), ranks[0].after
    assert sorted(seen) == list(range(count))


@pytest.mark.parametrize(
    ("count", "shape", "real_sequences"), [(26, (6, 4), [[6] * 4, [1, 1, 0, 0]]), (3, (6, 4), [[1, 1, 1, 0]])]
)
def test_an_uneven_last_step_leaves_no_rank_empty(count, shape, real_sequences):
    plan = plan_of(costs_of(count), shape, {})
    assert [
        [step.real_sequences for step in ranks] for ranks in all_ranks(plan, plan.start(0))
    ] == real_sequences


def test_grouping_and_packing_waste_little_balance_the_ranks_and_do_not_drift():
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(5.7, 1.0, 20000).clip(16, 4096).astype(np.int64)
    costs = Costs(lengths, 0 * lengths, lengths, rng.integers(0, 1000, 20000))
    plan = plan_of(costs, (8, 8), {"group_by_length": True})
    steps = all_ranks(plan, plan.start(0))
    assert lengths.sum() / sum(len(step.sequences) * step.length for ranks in steps for step in ranks) >= 0.95
    assert abs(np.corrcoef(range(256), [ranks[0].length for ranks in steps[:256]])[0, 1]) < 0.2
    cells = np.array([[costs.cells[real([step])].sum() for step in ranks] for ranks in steps[:-1]])
    assert (cells.max(axis=1) / cells.mean(axis=1)).mean() < 1.05
    assert (
        lengths.sum() / (4096 * plan_of(costs, (8, 8), {"pack_length": 4096}).order.count_sequences(0))
        >= 0.99
    )


def test_packs_do_not_run_from_the_longest_samples_down():
    lengths = np.random.default_rng(0).lognormal(5.7, 1.0, 8000).clip(16, 4096).astype(np.int64)
    plan = plan_of(Costs(lengths, 0 * lengths, lengths, 0 * lengths), (1, 1), {"pack_length": 4096})
    longest = [lengths[step.sequences[0]].max() for step in plan.steps(plan.start(0), 0)]
    assert abs(np.corrcoef(range(len(longest)), longest)[0, 1]) < 0.2


@given(st.lists(st.booleans(), min_size=1, max_size=400))
def test_a_selection_finds_its_chosen_positions(mask):
    mask = np.array(mask)
    selection = Selection.from_scan(np.split(mask, range(128, len(mask), 128)))
    assert selection.find(np.arange(selection.count)).tolist() == np.flatnonzero(mask).tolist()


@given(st.integers(1, 3000), st.floats(0.001, 0.999), st.integers(0, 9))
def test_the_validation_share_is_exact_and_stable_as_data_grows(count, fraction, seed):
    chosen = in_validation(np.arange(count), fraction, seed)
    assert abs(chosen.sum() - fraction * count) <= 1.01
    assert np.array_equal(in_validation(np.arange(2 * count), fraction, seed)[:count], chosen)
