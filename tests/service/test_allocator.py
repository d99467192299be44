"""The allocator's promises, for any queue on any cluster."""

import dataclasses
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from raytrain.cluster.grant import Need
from raytrain.service.allocator import (
    GROWTH_DELAY_SECONDS,
    GrowthDamper,
    Request,
    Resources,
    allocate,
    cap_of,
    in_line,
    nodes_to_vacate,
    unmet_needs,
)

OWNERS = ("finance", "health", "legal")


@st.composite
def queues(draw, alike=False):
    requests = []
    for number in range(draw(st.integers(1, 8))):
        replica = 1 if alike else draw(st.sampled_from([1, 1, 2, 4]))
        least = replica * draw(st.integers(1, 4))
        shape = (1, 1) if alike else draw(st.sampled_from([(1, 1), (1, 0), (2, 1), (0.5, 0.25)]))
        need = Need(least, least + replica * draw(st.integers(0, 8)), replica, replica, *shape)
        owner, priority = draw(st.sampled_from(OWNERS)), draw(st.integers(0, 2))
        requests.append(Request(f"run-{number}", owner, priority, number, need))
    return requests


clusters = st.lists(st.sampled_from([Resources(4, 4), Resources(8, 1), Resources(3), Resources(2, 2)]), max_size=6)
caps = st.dictionaries(st.sampled_from([*OWNERS, "*"]), st.integers(0, 12), max_size=2)


def by_owner(requests, workers):
    totals = Counter()
    for request in requests:
        totals[request.owner] += workers[request.name]
    return totals


def request(name, least, most, owner="legal", priority=0, arrival=0, **need):
    return Request(name, owner, priority, arrival, Need(least, most, **need))


@given(queues(), clusters, caps)
def test_no_more_is_granted_than_there_is_or_than_can_be_used(requests, nodes, caps):
    workers, waiting = allocate(requests, nodes, caps)
    for each in requests:
        assert each.need.within(workers[each.name]) == workers[each.name]
        assert (workers[each.name] == 0) == (each.name in waiting)
        assert workers[each.name] <= each.need.replica * sum(node.holds(each.replica) for node in nodes)
    assert sum(workers[each.name] * each.need.cpus for each in requests) <= sum(node.cpus for node in nodes)
    assert sum(workers[each.name] * each.need.gpus for each in requests) <= sum(node.gpus for node in nodes)
    assert all(total <= cap_of(owner, caps) for owner, total in by_owner(requests, workers).items())


@given(queues(alike=True), st.integers(0, 40), caps)
def test_no_slot_is_idle_that_a_run_could_use(requests, slots, caps):
    workers, _ = allocate(requests, [Resources(1, 1)] * slots, caps)
    for each in requests:
        below_cap = cap_of(each.owner, caps) - by_owner(requests, workers)[each.owner]
        room = min(slots - sum(workers.values()), below_cap)
        if workers[each.name]:
            assert room == 0 or workers[each.name] == each.need.most
        else:
            assert room < each.need.least


@given(queues(), clusters, caps, st.integers(0, 8))
def test_whether_a_run_waits_never_depends_on_those_behind_it(requests, nodes, caps, count):
    ahead = in_line(requests)[:count]
    waiting = allocate(requests, nodes, caps).shortfalls
    assert [each.name for each in ahead if each.name in waiting] == list(allocate(ahead, nodes, caps).shortfalls)


@given(queues(), clusters, caps, st.randoms())
def test_the_order_in_which_requests_are_read_changes_nothing(requests, nodes, caps, random):
    assert allocate(random.sample(requests, len(requests)), nodes, caps) == allocate(requests, nodes, caps)


@given(queues(alike=True), st.integers(0, 40))
def test_an_owner_gets_more_than_another_only_by_minimums_or_because_the_other_is_full(requests, slots):
    workers, _ = allocate(requests, [Resources(slots, slots)], {})
    totals = by_owner(requests, workers)
    hungry = {each.owner for each in requests if 0 < workers[each.name] < each.need.most}
    above_their_minimum = {each.owner for each in requests if workers[each.name] > each.need.least}
    assert all(totals[rich] <= totals[poor] + 1 for rich in above_their_minimum for poor in hungry)


@given(queues(alike=True), st.integers(4, 10))
def test_a_stream_of_later_runs_starves_nobody(requests, slots):
    """Each run needs three rounds of work, and in each round a small run arrives that never ends."""
    left = {each.name: 3 for each in requests}
    queue = [dataclasses.replace(each, priority=0) for each in requests]
    for now in range(3 * len(requests)):
        queue.append(request(f"late-{now}", 1, 1, arrival=100 + now, gpus=1))
        workers, _ = allocate(queue, [Resources(slots, slots)], {})
        left = {name: rounds - bool(workers[name]) for name, rounds in left.items() if rounds > bool(workers[name])}
        queue = [each for each in queue if each.name in left or each.name.startswith("late")]
    assert not left


def test_priority_takes_the_minimum_and_the_rest_is_shared():
    long = request("long", 1, 8, "health")
    assert allocate([long], [Resources(8)], {}).workers == {"long": 8}
    assert allocate([long, request("urgent", 6, 6, priority=1)], [Resources(8)], {}).workers == {"urgent": 6, "long": 2}
    assert allocate([long, request("urgent", 8, 8, priority=1)], [Resources(8)], {}).workers == {"urgent": 8, "long": 0}
    own = [request("first", 1, 8, arrival=1), request("second", 1, 8, arrival=2)]
    assert allocate([long, *own], [Resources(8)], {}).workers == {"long": 4, "first": 2, "second": 2}
    own[1] = dataclasses.replace(own[1], priority=1)
    assert allocate([long, *own], [Resources(8)], {}).workers == {"long": 4, "first": 1, "second": 3}


def test_workers_must_fit_on_nodes_and_not_only_in_the_total():
    nodes = [Resources(3)] * 2
    assert allocate([request("run", 1, 8, cpus=2)], nodes, {}).workers == {"run": 2}
    assert allocate([request("run", 4, 4, step=4, replica=4)], nodes, {}).shortfalls == {"run": ("room", 0)}


def test_a_run_without_gpus_leaves_the_gpu_nodes_cores_alone():
    requests = [request("cpus", 4, 4), request("gpus", 4, 4, arrival=1, gpus=1)]
    assert allocate(requests, [Resources(4, 4), Resources(4)], {}).workers == {"cpus": 4, "gpus": 4}


def test_growth_waits_but_a_cut_or_a_start_does_not():
    damper = GrowthDamper({"long": 4})
    assert damper.grants({"long": 2, "new": 2}, 0) == {"long": 2, "new": 2}
    assert damper.grants({"long": 4}, 1) == {"long": 2}
    assert damper.grants({"long": 2}, 2) == {"long": 2}
    assert damper.grants({"long": 4}, 1 + GROWTH_DELAY_SECONDS) == {"long": 2}
    assert damper.grants({"long": 4}, 1 + 2 * GROWTH_DELAY_SECONDS) == {"long": 4}


def test_the_emptiest_nodes_are_vacated_and_only_if_that_is_enough():
    free = {"a": Resources(1), "b": Resources(3), "c": Resources(2)}
    movable = {"a": Resources(3), "b": Resources(1), "c": Resources(1)}
    vacated = [nodes_to_vacate(Resources(4), count, free, movable) for count in (1, 2, 3)]
    assert vacated == [{"b"}, {"a", "b"}, set()]
    assert not nodes_to_vacate(Resources(2), 2, free, movable)


@given(queues(), caps)
def test_the_autoscaler_is_asked_for_all_that_runs_lack_within_the_caps(requests, caps):
    assert sum(need.most for need in unmet_needs(requests, {}, {})) == sum(each.need.most for each in requests)
    assert not unmet_needs(requests, {each.name: each.need.most for each in requests}, caps)
    for owner in OWNERS:
        asked = unmet_needs([each for each in requests if each.owner == owner], {}, caps)
        assert sum(need.most for need in asked) <= cap_of(owner, caps)
