"""The state machine of a ZeRO run."""

from raytrain.distributed.gang import GangMembership
from raytrain.distributed.messages import Failure, Heartbeat, PollRequest, Report, StateVersion

PEER_GONE = Failure("RuntimeError", "Connection closed by peer", step=7)


def send(gang, now, name, generation=1, size=2, **values):
    gang.on_heartbeat(
        Heartbeat(name, node=f"node-{name}", generation=generation, gang_size=size, phase="working", **values), now
    )
    gang.tick(now)
    return gang.reply_for(name)


def test_the_error_of_a_peers_death_is_retried_without_limit():
    gang = GangMembership()
    for generation in range(1, 20):
        now = generation * 100
        send(gang, now, f"a{generation}", generation)
        send(gang, now, f"b{generation}", generation)
        for later in (1, 3, 5):
            send(gang, now + later, f"a{generation}", generation, failure=PEER_GONE)
    reply = gang.poll(PollRequest())
    assert reply.failure is None and [line.kind for line in reply.events] == ["lost"] * 18


def test_an_error_with_everyone_alive_stops_the_run_the_second_time():
    gang, verdicts = GangMembership(), []
    for generation in (1, 2):
        for later in (0, 2):
            send(gang, generation * 10 + later, "b", generation)
            send(gang, generation * 10 + later, "a", generation, failure=PEER_GONE)
        verdicts.append(gang.poll(PollRequest()).failure)
    assert verdicts == [None, PEER_GONE]


def test_notice_to_one_ends_the_gang_once_all_have_saved():
    gang = GangMembership()
    send(gang, 0, "a")
    assert not send(gang, 0, "b").end
    gang.poll(PollRequest(draining=frozenset({"node-b"})))
    assert send(gang, 1, "a").end == "boundary"
    assert not send(gang, 2, "a", saved=True).release
    assert send(gang, 2, "b", saved=True).release
    assert [line.kind for line in gang.poll(PollRequest()).events] == ["left"]


def test_a_worker_of_an_old_gang_cannot_report():
    gang = GangMembership()
    send(gang, 0, "new", generation=2)
    version = StateVersion(1, 1)
    assert send(gang, 1, "old", generation=1, version=version, step=9, reports=(Report(version, {"step": 9}),)).release
    assert gang.poll(PollRequest()).reports == []
