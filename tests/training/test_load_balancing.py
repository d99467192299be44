import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.data.samplers import assign_micro_batches
from raytrain.training.load_balancing import LoadBalancer, shares_for

UPDATE = 256


def seconds(shares, costs, paces):
    """Whoever computes anything also has an update on the critical path."""
    tokens = [UPDATE + sum(costs[item] for item in share) if share else 0 for share in shares]
    return max(count * pace for count, pace in zip(tokens, paces, strict=True))


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=6), st.lists(st.floats(1, 20), min_size=1, max_size=3))
def test_shares_cover_everything_and_are_near_the_best_possible(costs, paces):
    shares = shares_for(costs, paces)
    assert sorted(item for share in shares for item in share) == list(range(len(costs)))
    every = itertools.product(range(len(paces)), repeat=len(costs))
    best = min(
        seconds([[n for n, owner in enumerate(owners) if owner == w] for w in range(len(paces))], costs, paces)
        for owners in every
    )
    assert seconds(shares, costs, paces) <= min(
        1.7 * best, seconds(assign_micro_batches(costs, len(paces)), costs, paces)
    )


def test_a_straggler_gets_no_micro_batch_that_its_update_would_make_late():
    assert shares_for([1024, 536, 232, 184], [1, 7]) == [[0, 1, 2, 3], []]


def test_noise_leaves_the_shares_even():
    assert shares_for([40, 30, 20, 10], [1.0, 1.15]) == assign_micro_batches([40, 30, 20, 10], 2)


@pytest.mark.parametrize("slowness", [5, 10, 100])
def test_a_straggler_costs_next_to_nothing_and_gets_its_share_back_when_it_recovers(slowness):
    balancer, costs = LoadBalancer(2), [1000, 900, 800, 700]

    def step(paces):
        shares = balancer.assign(costs)
        balancer.observe([pace if share else 0 for pace, share in zip(paces, shares, strict=True)])
        return seconds(shares, costs, paces)

    step([1, slowness])
    assert sum(step([1, slowness]) for _ in range(3000)) < 1.03 * 3000 * (UPDATE + sum(costs))
    assert [step([1, 1]) for _ in range(14 * slowness + 5)][-1] == UPDATE + sum(costs) / 2
