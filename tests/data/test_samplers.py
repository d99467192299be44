import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from raytrain.data.samplers import ShuffleSampler, assign_micro_batches, derive_seed, group_by_length, permute


@given(st.integers(1, 300), st.integers(1, 40), st.integers(0, 2**32))
def test_each_example_comes_once_an_epoch(size, batch_size, seed):
    order = ShuffleSampler(size, max(batch_size, size // 20), seed)
    for epoch in range(2):
        steps = range(epoch * order.steps_per_epoch + 1, (epoch + 1) * order.steps_per_epoch + 1)
        assert sorted(index for step in steps for index in order.indices(step)) == list(range(size))


def test_epochs_and_seeds_shuffle_differently():
    assert len({tuple(ShuffleSampler(50, 50, seed).indices(step)) for seed in (0, 1) for step in (1, 2)}) == 4


def test_any_example_is_as_likely_to_come_first():
    firsts = [int(permute(np.array([0]), 20, seed)[0]) for seed in range(2000)]
    assert chisquare(np.bincount(firsts)).pvalue > 0.001


def test_a_step_deep_in_a_huge_corpus_needs_no_earlier_one():
    indices = ShuffleSampler(10**12, 256, 0).indices(3 * 10**9)
    assert len(set(indices)) == 256 and 10**11 < max(indices) < 10**12


def test_the_order_is_part_of_the_checkpoint_format():
    """A run resumed after an upgrade has to see the examples that it would have seen."""
    assert derive_seed(0, "dropout", 1, 0) == 8860450532609458304
    assert ShuffleSampler(50, 8, 0).indices(9) == [20, 21, 32, 18, 29, 24, 25, 30]


def test_micro_batches_hold_examples_of_like_length():
    examples = [{"input_ids": np.zeros(length)} for length in (3, 9, 4, 8, 5)]
    assert group_by_length([len(each["input_ids"]) for each in examples], 2) == [[1, 3], [4, 2], [0]]


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.integers(1, 12))
def test_shares_cover_everything_and_differ_by_at_most_one_item(costs, workers):
    shares = assign_micro_batches(costs, workers)
    assert sorted(item for share in shares for item in share) == list(range(len(costs)))
    loads = [sum(costs[item] for item in share) for share in shares]
    assert max(loads) - min(loads) <= max(costs)
