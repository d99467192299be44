"""The state machine of a ZeRO run."""

from raytrain.distributed.gang import GangMembership
from raytrain.distributed.messages import Failure, Heartbeat, PollRequest

PEER_GONE = Failure("RuntimeError", "Connection closed by peer", step=7)


def beat(gang, now, name, view=1, size=2, **values):
    gang.hear(Heartbeat(name, node=f"node-{name}", view=view, size=size, phase="working", **values), now)
    gang.tick(now)
    return gang.direct(name)


def test_the_error_of_a_peers_death_is_retried_without_limit():
    gang = GangMembership(1, 0)
    for view in range(1, 20):
        now = view * 100
        beat(gang, now, f"a{view}", view)
        beat(gang, now, f"b{view}", view)
        for later in (1, 3, 5):
            beat(gang, now + later, f"a{view}", view, failure=PEER_GONE)
    news = gang.poll(PollRequest())
    assert news.failure is None and [line.kind for line in news.events] == ["lost"] * 18


def test_an_error_with_everyone_alive_stops_the_run_the_second_time():
    gang, verdicts = GangMembership(1, 0), []
    for view in (1, 2):
        for later in (0, 2):
            beat(gang, view * 10 + later, "b", view)
            beat(gang, view * 10 + later, "a", view, failure=PEER_GONE)
        verdicts.append(gang.poll(PollRequest()).failure)
    assert verdicts == [None, PEER_GONE]


def test_notice_to_one_ends_the_gang_once_all_have_saved():
    gang = GangMembership(1, 0)
    beat(gang, 0, "a")
    assert not beat(gang, 0, "b").end
    gang.poll(PollRequest(draining=frozenset({"node-b"})))
    assert beat(gang, 1, "a").end == "boundary"
    assert not beat(gang, 2, "a", saved=True).release
    assert beat(gang, 2, "b", saved=True).release
    assert [line.kind for line in gang.poll(PollRequest()).events] == ["left"]


def test_a_worker_of_an_old_gang_cannot_report():
    gang = GangMembership(1, 0)
    beat(gang, 0, "new", view=2)
    assert beat(gang, 1, "old", view=1, stamp=(1, 1), step=9, reports=(((1, 1), {"step": 9}),)).release
    assert gang.poll(PollRequest()).reports == []
