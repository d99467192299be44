"""The protocol alone. The simulation asserts at every step that what was committed stays so."""

import pytest

from raytrain.distributed.failure_detector import FailureDetector
from raytrain.distributed.messages import Failure
from raytrain.distributed.retry_policy import RetryPolicy
from tests.rigs.simulation import World

SIZES = [(1, 2), (1, 3), (2, 4), (3, 3), (2, 8)]


def storm(seed, least, most, spare_a_holder, seconds=90):
    world = World(seed, least, most, 10**6, spare_a_holder)
    world.fault_rate, world.lost_answers = 0.4, 0.05
    world.run(seconds)
    world.fault_rate = 0
    reached = len(world.log)
    assert world.run(200, lambda: len(world.log) > reached + 5 and world.log[-1]["workers"] == most), "it is stuck"
    return world


def training(least, most):
    world = World(0, least, most, 10**6, spare_a_holder=False)
    assert world.run(30, lambda: len(world.log) > 14 and world.log[-1]["workers"] == most)
    return world


def seconds_to_go_on(world):
    began, workers = world.now, len([worker for worker in world.workers if worker.frozen_until < world.now])
    assert world.run(60, lambda: world.log[-1]["workers"] == workers)
    return world.now - began


@pytest.mark.parametrize("seed", range(40))
def test_while_one_holder_survives_no_step_is_redone(seed):
    assert storm(seed, *SIZES[seed % 5], spare_a_holder=True).redone == 0


@pytest.mark.parametrize("seed", range(50))
def test_whatever_is_lost_the_run_goes_on(seed):
    assert storm(seed, *SIZES[seed % 5], spare_a_holder=False).faults > 10


@pytest.mark.parametrize(("most", "seed"), [(64, 0), (64, 1), (256, 0), (256, 1)])
def test_large_groups(most, seed):
    world = storm(seed, most // 4, most, spare_a_holder=True, seconds=40)
    assert world.redone == 0 and world.faults > 5


def test_a_kill_is_acted_on_sooner_than_a_silence():
    killed, frozen = training(1, 3), training(1, 3)
    killed.remove(killed.workers[0], replace=False)
    frozen.workers[0].frozen_until = float("inf")
    assert seconds_to_go_on(killed) < 1.5 < seconds_to_go_on(frozen) < 3


def test_a_worker_given_up_on_by_mistake_rejoins():
    world = training(1, 2)
    sleeper = world.workers[0]
    sleeper.frozen_until = world.now + 5
    seconds_to_go_on(world)
    assert world.run(30, lambda: world.log[-1]["workers"] == 2) and sleeper in world.workers
    assert [event["event"] for event in world.events if event["worker"] == sleeper.name] == ["joined", "lost", "joined"]


def test_a_lone_worker_sends_few_heartbeats_and_is_still_missed():
    world = training(1, 1)
    (sleeper,) = world.workers
    assert sleeper.worker_state.reply.interval > training(1, 2).workers[0].worker_state.reply.interval
    sleeper.frozen_until = float("inf")
    assert world.run(10, lambda: world.events[-1]["event"] == "lost")


def test_below_the_minimum_the_run_saves_and_waits():
    world = training(2, 2)
    world.remove(world.workers[0], replace=False)
    world.run(30)
    assert (world.reply.state, world.reply.placed, world.checkpoint[0]) == ("waiting", 1, len(world.log))
    world.remove(world.workers[0])
    world.arrivals.append((world.now, None))
    assert world.run(60, lambda: len(world.log) > 30) and world.redone == 0


def test_when_everyone_has_notice_the_state_is_saved_first():
    world = training(1, 3)
    leaving = list(world.workers)
    for worker in leaving:
        worker.worker_state.set(leaving=True)
    assert world.run(60, lambda: len(world.log) > 40) and world.redone == 0
    assert not set(leaving) & set(world.workers)


def test_a_stop_saves_the_last_step():
    world = training(1, 3)
    world.stopping = True
    assert world.run(10, lambda: world.reply.state == "stopped") and world.checkpoint[0] == len(world.log)


def test_patience_grows_with_the_step_time_and_with_each_mistake():
    quick, slow = FailureDetector(step_seconds=0.1), FailureDetector(step_seconds=20)
    assert slow.silence_limit(corroborated=False) >= 60 and slow.stuck_limit >= 100
    before = quick.silence_limit(corroborated=False)
    quick.on_false_alarm()
    assert quick.silence_limit(corroborated=False) == 2 * before


def test_only_a_fault_that_repeats_stops_the_run():
    policy = RetryPolicy()
    for number in range(100):
        policy.on_worker_started(f"w{number}", f"node{number}")
        policy.on_worker_lost(f"w{number}", f"node{number}")
        policy.on_error(Failure("ValueError", "", step=number))
    assert policy.fatal is None
    policy.on_error(Failure("ValueError", "again", step=99))
    assert policy.fatal.message == "again"


def test_workers_that_keep_dying_on_a_live_node_stop_the_run():
    policy = RetryPolicy()
    for number in range(5):
        assert policy.fatal is None
        policy.on_worker_started(f"w{number}", "node")
        policy.on_worker_lost(f"w{number}", "node")
    assert "lack of memory" in policy.fatal.message


@pytest.mark.parametrize(("most", "replica"), [(2, 1), (5, 1), (8, 2)])
@pytest.mark.parametrize("seed", range(4))
def test_a_run_follows_any_grant_and_redoes_no_step(seed, most, replica):
    world = World(seed, replica, most, 10**6, spare_a_holder=True, replica=replica)
    world.lost_answers = 0.05
    for _ in range(25):  # most grants come while workers are still loading, joining or leaving
        world.granted = replica * world.random.randint(1, most // replica)
        world.run(world.random.choice([0.1, 0.5, 2, 8]))
    for world.granted in (most, replica):
        reached = len(world.log)
        assert world.run(60, lambda at=reached: len(world.log) > at and world.log[-1]["workers"] == world.granted)
    assert world.run(2, lambda: len(world.workers) == replica)
    assert world.redone == 0 and world.events_of("yielded") and not world.events_of("lost")


def test_a_worker_that_is_still_loading_yields_before_one_that_trains():
    world = training(1, 2)
    world.remove(world.workers[0])
    (survivor,) = world.workers
    assert world.run(30, lambda: len(world.workers) == 2)
    world.granted = 1
    assert world.run(0.5, lambda: world.workers == [survivor]) and not world.events_of("yielded")
