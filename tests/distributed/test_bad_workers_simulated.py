"""Workers that fail in dirtier ways than dying, against the protocol alone and in simulated time."""

import pytest

from raytrain.distributed.failure_detector import FailureDetector
from raytrain.distributed.gang import GangMembership
from raytrain.distributed.health_warnings import StallDetector
from raytrain.distributed.messages import Failure, Heartbeat, PollReply, PollRequest
from raytrain.distributed.retry_policy import RetryPolicy
from tests.rigs.simulation import CLEAN_FAULTS, DIRTY_FAULTS, World

FOREVER = float("inf")
SHAPES = [(1, 3, 1), (1, 4, 2), (2, 6, 2), (2, 5, 1), (3, 12, 3)]


def training(least, most, replica=1):
    world = World(0, least, most, 10**6, spare_a_holder=False, replica=replica)
    assert world.run(30, lambda: len(world.log) > 14 and world.log[-1]["workers"] == most)
    return world


def steps_on(world, workers, within):
    reached = len(world.log)
    return world.run(within, lambda: len(world.log) > reached + 2 and world.log[-1]["workers"] == workers)


@pytest.mark.parametrize("seed", range(25))
def test_a_storm_of_every_fault_on_replicas_of_any_size(seed):
    least, most, replica = SHAPES[seed % 5]
    world = World(seed, least, most, 10**6, spare_a_holder=True, replica=replica)
    world.kinds, world.fault_rate, world.lost_answers = CLEAN_FAULTS + 2 * DIRTY_FAULTS, 0.3, 0.05
    world.run(150)
    world.fault_rate = 0
    world.run(45)
    assert steps_on(world, most, within=600), "it is stuck"
    assert len(world.injected.keys() & set(DIRTY_FAULTS)) > 1 and not any(line["flaw"] for line in world.log)
    assert world.redone == 0 or any(event["went_back"] for event in world.events_of("diverged"))


def test_a_hung_worker_is_replaced_within_seconds():
    world = training(1, 2)
    hung, began = world.workers[0], world.now
    hung.hung = True
    assert steps_on(world, 1, within=60) and world.now - began < 12
    assert steps_on(world, 2, within=20) and hung not in world.workers and world.redone == 0
    assert [event["worker"] for event in world.events_of("hung")] == [hung.name]


def test_a_worker_that_wakes_from_a_long_freeze_is_not_taken_for_hung():
    world = training(1, 2)
    frozen = world.workers[0]
    assert world.run(5, lambda: frozen.passes._in_pass)
    frozen.frozen_until = world.now + 40
    assert steps_on(world, 1, within=20) and steps_on(world, 2, within=60)
    assert frozen in world.workers and not world.events_of("hung")
    assert max(frozen.passes.heartbeat_fields()["longest_passes"].values()) < 1, "a later hang is found as soon as ever"


def test_a_stop_saves_although_a_worker_hangs():
    world = training(1, 2)
    world.workers[0].hung = world.stopping = True
    assert world.run(15, lambda: world.reply.state == "stopped") and world.checkpoint[0] == len(world.log)


@pytest.mark.parametrize("fault", [{"hung": True}, {"error": "OutOfMemoryError"}])
def test_the_rest_of_a_replica_saves_before_ray_train_ends_it(fault):
    world = training(1, 2, replica=2)
    vars(world.workers[0]).update(fault)
    before = list(world.workers)
    assert world.run(60, lambda: not set(before) & set(world.workers)) and steps_on(world, 2, within=30)
    assert world.redone == 0


def test_a_lone_worker_gets_half_an_hour():
    world = training(1, 1)
    world.workers[0].hung = True
    assert not world.run(1790, lambda: world.events_of("hung"))
    assert world.run(20, lambda: world.events_of("hung")) and steps_on(world, 1, within=30)


@pytest.mark.parametrize(
    ("activity", "longest", "patient_for", "hung_at"),
    [
        ("step", {"step": 0.05}, 9, 11),
        ("step", {"step": 30}, 140, 160),
        ("evaluation", {"step": 0.5}, 90, 110),
        ("evaluation", {"step": 0.5, "evaluation": 0.2}, 9, 11),
        ("storage", {"step": 0.05}, 1700, 1900),
    ],
)
def test_the_limit_follows_the_passes_that_others_have_finished(activity, longest, patient_for, hung_at):
    def is_hung(seconds, others_wait=True):
        own = Heartbeat("a", activity=activity, computing=seconds)
        return FailureDetector().is_hung(
            own, [own, Heartbeat("b", waiting=seconds * others_wait, longest_passes=longest)], False
        )

    assert not is_hung(patient_for) and is_hung(hung_at) and not is_hung(min(hung_at, 1700), others_wait=False)


def test_a_gang_that_makes_no_pass_is_killed_and_restarted():
    gang, passes = GangMembership(), {"step": 0.5}
    for computing in (100, 130):
        assert not gang.reply_for("a").kill
        for name in "ab":
            gang.on_heartbeat(
                Heartbeat(name, generation=1, gang_size=2, phase="working", computing=computing, longest_passes=passes),
                1,
            )
        gang.tick(1)
    assert gang.reply_for("a").kill and [event.kind for event in gang.poll(PollRequest()).events] == ["hung"]


def test_the_status_says_when_no_step_has_come():
    stall, training = StallDetector(0), PollReply(state="training")
    assert not any(stall.describe(step, training, step / 5) for step in range(1, 11))
    said = [stall.describe(10, training, 2 + seconds) for seconds in (4, 7, 12, 100)]
    assert said == ["", "no step for 5 s", "no step for 10 s", "no step for 90 s"]
    assert stall.describe(10, PollReply(state="training", evaluating=True), 102) == "no step for 90 s, evaluating"
    assert stall.describe(11, training, 103) == ""


def test_a_newcomer_that_cannot_load_is_dropped_and_its_node_avoided():
    world = training(1, 2)
    victim = world.workers[0]
    world.full_disks.add(victim.node)
    world.remove(victim, failed=True)
    assert steps_on(world, 1, within=5) and steps_on(world, 2, within=40)
    assert len(world.events_of("dropped")) == 1 and world.reply.avoided == {victim.node}
    world.run(600)
    assert not world.reply.avoided


def test_a_job_that_nobody_can_load_fails_however_many_nodes_there_are():
    class Everywhere(set):
        def __contains__(self, node):
            return True

    world = World(0, 1, 8, 10, spare_a_holder=False)
    world.full_disks, world.may_fail = Everywhere(), True
    assert world.run(5, lambda: world.reply and world.reply.failure).kind == "StorageError"


def test_unrelated_errors_far_apart_do_not_add_up():
    policy = RetryPolicy()
    for step in (100, 1900, 3700):
        policy.on_progress(step)
        policy.on_join_failure(Failure("OSError", "", step=0), others_loaded=False, others_loading=False)
    assert policy.fatal is None


def test_a_corrupt_worker_is_outvoted_and_nothing_is_redone():
    world = training(1, 3)
    corrupt = world.workers[0]
    corrupt.flaw = "flipped"
    assert steps_on(world, 2, within=5) and steps_on(world, 3, within=20) and world.redone == 0
    assert [event["nodes"] for event in world.events_of("diverged")] == [[corrupt.node]]


def test_a_worker_that_slept_through_a_return_to_the_checkpoint_is_not_trusted():
    world = training(1, 3)
    sleeper, first, _ = world.workers
    sleeper.frozen_until = world.now + 20
    assert steps_on(world, 2, within=10)
    first.flaw = "flipped"
    assert world.run(10, lambda: world.events_of("diverged")) and world.run(15, lambda: world.redone)
    assert sleeper in world.workers and world.run(30, lambda: sleeper not in world.workers)


def test_two_workers_that_keep_disagreeing_stop_the_run():
    policy = RetryPolicy()
    for _ in range(5):
        assert policy.fatal is None
        policy.on_rollback(40, ["aaa", "bbb"])
    assert "aaa, bbb" in policy.fatal.message


def unreachable(least, most, count):
    world = World(0, least, most, 10**6, spare_a_holder=False)
    world.may_fail = True
    world.run(0.1)
    for worker in world.workers[:count]:
        worker.unreachable_until = FOREVER
    return world


def test_workers_that_can_never_connect_say_why_and_stop_the_run():
    world = unreachable(2, 2, count=2)
    assert world.run(20, lambda: world.reply.state == "waiting" and "no such interface" in world.reply.message)
    assert "no such interface" in world.run(60, lambda: world.reply.failure).message and world.connections < 10


@pytest.mark.parametrize(("least", "most"), [(1, 2), (2, 4)])
def test_a_run_that_can_do_with_fewer_goes_on_and_says_so(least, most):
    world = unreachable(least, most, count=1)
    assert steps_on(world, least, within=60) and "more cannot connect" in world.reply.message
    assert world.events_of("cannot_connect")[0]["reason"] == "no such interface"
    before = world.connections
    world.run(900)
    assert not world.reply.failure and world.connections - before < 40


@pytest.mark.parametrize("seconds", [12, 55])
def test_a_slow_connection_is_not_a_stuck_one(seconds):
    world = World(0, 8, 8, 10**6, spare_a_holder=False)
    world.connect_seconds = seconds
    assert steps_on(world, 8, within=seconds + 5) and world.connections == 1
