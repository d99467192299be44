"""The scheduler's decisions, in simulated time. `test_on_ray.py` has the same on real nodes."""

import pytest

import raytrain
from raytrain.cluster.grant import Need
from raytrain.cluster.jobs_api import ClusterUnreachable
from raytrain.service.allocator import Resources
from raytrain.service.attempts import attempt_numbers
from raytrain.service.cluster_view import Holding
from raytrain.service.supervisor import MOST_CRASHES, MOST_LOSSES, SILENT_SECONDS
from raytrain.service.usage import OUTSIDE, samples_since
from raytrain.storage import locate
from tests.rigs.queue import enqueue, listed, team_on
from tests.rigs.servers import wait_for, webhook


@pytest.fixture
def storage(tmp_path):
    return locate(tmp_path / "runs")


@pytest.fixture
def team(storage):
    with team_on(storage) as team:
        yield team


def test_an_urgent_run_shrinks_one_run_and_pauses_another_until_it_has_finished(storage):
    with team_on(storage, slots=4) as team:
        enqueue(storage, "elastic", (1, 4), "health")
        enqueue(storage, "rigid", (2, 2), "finance")
        assert team.run() == {"elastic": 2, "rigid": 2}
        enqueue(storage, "urgent", (3, 3), priority=1)
        assert team.run(1) == {"elastic": 1, "rigid": 0, "urgent": 3}
        team.end("urgent", "finished", "SUCCEEDED")
        assert team.run(1) == {"elastic": 1, "rigid": 2}
        assert team.run() == {"elastic": 2, "rigid": 2} and team.drivers() == {"elastic": 1, "rigid": 1}


def test_a_waiting_run_says_what_it_lacks_who_holds_that_and_its_place(storage):
    with team_on(storage, slots=4, caps={"finance": 1}) as team:
        team.holdings = [Holding("by-hand", False, "node", Resources(1))]
        enqueue(storage, "first", (1, 1), "finance")
        enqueue(storage, "capped", (1, 1), "finance")
        enqueue(storage, "large", (3, 3))
        enqueue(storage, "huge", (2, 2), gpus=1)
        team.run()
        runs = listed(storage)
    first = "first (finance, priority 0, 1 worker)"
    assert [(run.name, run.state, run.position) for run in runs.values()] == [
        ("first", "starting", None),
        ("capped", "queued", 1),
        ("large", "queued", 2),
        ("huge", "queued", 3),
    ]
    assert runs["capped"].message == (
        f"needs 1 worker of 1 CPU, and finance's cap of 1 leaves 0. The rest is held by {first}. It is number 1 in line"
    )
    assert runs["large"].message == (
        "needs 3 workers of 1 CPU, and there is room for 2. The cluster is held by by-hand (outside the queue, 1 CPU) "
        f"and {first}. It is number 2 in line"
    )
    assert (
        "2 workers of 1 GPU and 1 CPU, and the whole cluster cannot hold that, as it has 4 CPUs" in runs["huge"].message
    )
    assert listed(storage)["large"].message == "no scheduler is running on this storage"
    assert [sample.held for sample in samples_since(team.queue, team.queue.state().time - 600)] == [
        [["by-hand", OUTSIDE, 1]]
    ]


def test_a_new_priority_reorders_the_line_and_a_resumed_run_goes_to_its_back(team, storage):
    for name in "abc":
        enqueue(storage, name, (2, 2))
    assert team.run() == {"a": 2, "b": 0, "c": 0}
    raytrain.set_priority(str(storage / "c"), 1)
    assert team.run(1) == {"a": 0, "b": 0, "c": 2}
    assert raytrain.stop(str(storage / "b")).state == "stopped"
    raytrain.stop(str(storage / "c"), timeout=0)
    assert team.run() == {"a": 0, "c": 2}, "a run keeps its workers until it has saved"
    team.end("c", "stopped", "SUCCEEDED")
    raytrain.resume(str(storage / "c"), priority=0)
    raytrain.resume(str(storage / "b"))
    assert team.run() == {"a": 2, "b": 0, "c": 0}
    assert [(run.name, run.position) for run in listed(storage).values()] == [("a", None), ("c", 1), ("b", 2)]


def test_a_driver_says_what_each_stage_needs(team, storage):
    enqueue(storage, "stages", (2, 2))
    enqueue(storage, "later", (1, 2))
    assert team.run() == {"stages": 2, "later": 0}
    team.report("stages", need=Need())
    assert team.run() == {"stages": 0, "later": 2} and "stages" in team.drivers()


def test_a_new_scheduler_takes_live_drivers_over_and_restarts_those_of_a_lost_cluster(team, storage):
    enqueue(storage, "a")
    enqueue(storage, "b")
    team.run()
    team.restart()
    assert team.run() == {"a": 1, "b": 1} and team.drivers() == {"a": 1, "b": 1}
    team.end("b", "finished", "SUCCEEDED")
    for number in range(2, MOST_LOSSES + 1):  # a lost cluster is seldom a run's fault
        team.jobs.statuses.clear()
        team.restart()
        assert team.run(1500, every=300) == {"a": 1} and team.drivers() == {"a": number}
    team.jobs.statuses.clear()
    assert team.run() == {} and "20 drivers were lost" in listed(storage)["a"].message


def test_a_run_whose_ray_job_is_refused_holds_nobody_else_up(team, storage, monkeypatch):
    start = team.jobs.start

    def refusing(job, *arguments):
        if job.startswith("refused"):
            raise ClusterUnreachable("It answered 400.")
        start(job, *arguments)

    monkeypatch.setattr(team.jobs, "start", refusing)
    enqueue(storage, "refused")
    enqueue(storage, "good")
    team.run(60, every=2)
    assert team.drivers() == {"good": 1} and len(attempt_numbers(storage / "refused")) < 7


def test_nothing_starts_or_shrinks_while_the_head_does_not_answer(team, storage):
    enqueue(storage, "a", (1, 2))
    team.run()
    team.jobs.reachable = False
    team.run()
    enqueue(storage, "b")
    assert team.run(600, every=60) == {"a": 2, "b": 0} and "does not answer" in listed(storage)["b"].message
    team.jobs.reachable = True
    assert team.run() == {"a": 1, "b": 1} and team.drivers() == {"a": 1, "b": 1}


def test_an_error_of_the_job_is_not_retried(team, storage):
    enqueue(storage, "bad")
    team.run()
    team.end("bad", "failed", message="The data is wrong.\nIn this way.")
    assert team.run() == {} and not team.queue.tickets()
    assert (listed(storage)["bad"].state, listed(storage)["bad"].message) == ("failed", "The data is wrong.")
    assert "In this way." in "".join(raytrain.logs(str(storage / "bad")))
    raytrain.resume(str(storage / "bad"))
    assert team.run() == {"bad": 1} and team.drivers() == {"bad": 2}


def test_crashes_are_retried_only_while_the_run_saves_more(team, storage):
    enqueue(storage, "run")
    for number in range(1, 2 * MOST_CRASHES + 1):
        team.run(30, every=5)
        assert team.drivers() == {"run": number}
        team.report("run", saved=str(min(number, MOST_CRASHES + 1)))
        team.end("run")
        if number % 2:
            team.restart()
    assert team.run(30, every=5) == {}
    run = listed(storage)["run"]
    assert run.state == "failed" and "5 drivers in a row crashed" in run.message and "signal 9" in run.message


def test_a_silent_driver_is_replaced(team, storage):
    enqueue(storage, "run")
    team.run()
    team.silent = {"run"}
    team.run(3600, every=1200)
    assert team.drivers() == {"run": 1}, "the scheduler was away, and could not have heard it"
    team.run(SILENT_SECONDS, every=5)
    assert team.drivers() == {"run": 2} and team.queue.state().runs["run"].attempt == 2


def test_ray_job_stop_stops_a_run_but_another_sigterm_does_not(team, storage):
    enqueue(storage, "by-hand")
    enqueue(storage, "evicted")
    team.run()
    team.end("by-hand", "stopped", "STOPPED")
    team.end("evicted", "stopped", "SUCCEEDED")
    assert team.run() == {"evicted": 1} and team.drivers() == {"evicted": 2}
    assert listed(storage)["by-hand"].state == "stopped"


def test_a_run_that_another_driver_has_waits_without_its_slots(team, storage):
    enqueue(storage, "taken", (2, 2))
    enqueue(storage, "other", (2, 2))
    team.run()
    team.end("taken", "busy")
    assert team.run() == {"taken": 0, "other": 2} and listed(storage)["taken"].message == "another driver has this run"
    assert team.run(30, every=5) == {"taken": 2, "other": 0} and team.drivers()["taken"] == 2


def test_damaged_and_newer_files_do_not_stop_the_queue(team, storage):
    for name in ("deleted", "newer", "good"):
        enqueue(storage, name)
    (storage / "deleted").delete()
    (storage / "newer/.queue/submission.json").write_json({"format_version": 2})
    (team.queue.folder / "tickets/torn.json").write(b'{"id": ')
    (team.queue.folder / "tickets/newer.json").write_json({"format_version": 2})
    (team.queue.folder / "state.json").write(b"\0\0\0")
    team.restart()
    assert team.run() == {"good": 1} and set(team.queue.tickets()) == {"newer", "good"}
    assert "newer raytrain" in listed(storage)["newer"].message


def test_a_folder_that_cannot_be_written_or_read_holds_nobody_else_up(team, storage):
    for name in ("unwritable", "unreadable", "good"):
        enqueue(storage, name, (2, 2))
    (storage / "unwritable/.queue/attempts").write(b"")  # root may write anywhere, but not inside a file
    (storage / "unreadable/.queue/submission.json").delete()
    (storage / "unreadable/.queue/submission.json/folder").write(b"")
    assert team.run() == {"unwritable": 0, "good": 2} and team.drivers() == {"good": 1}
    runs = listed(storage)
    assert "Cannot write" in runs["unwritable"].message and "Cannot read" in runs["unreadable"].message
    (storage / "unwritable/.queue/attempts").delete()
    assert team.run(70, every=10) == {"unwritable": 2, "good": 0}


def test_only_what_could_ever_run_is_asked_of_an_autoscaler(team, storage):
    team.nodes = {"node": Resources(4, 2)}
    team.growth = "limited"
    enqueue(storage, "auto", (1, 8), gpus=None)
    enqueue(storage, "never", (3, 3), gpus=1)
    team.holdings = [Holding("auto", True, "node", Resources(2, 2))]
    assert team.run() == {"auto": 2, "never": 0} and team.queue.state().unmet == (Need(1, 6, gpus=1),)


def test_small_workers_make_way_for_a_replica_that_needs_a_whole_node(team, storage):
    team.nodes = dict.fromkeys("ab", Resources(2))
    enqueue(storage, "small", (1, 4))
    enqueue(storage, "whole", (2, 2), "health", step=2, replica=2)
    team.holdings = [Holding("small", True, node, Resources(1)) for node in "ab"]

    def vacated():
        team.run(10)
        return {name: each.vacate for name, each in team.queue.state().runs.items()}

    assert vacated() == {"small": ("a",), "whole": ()}
    team.holdings = [Holding("small", True, "b", Resources(2))]
    assert vacated()["small"] == ("a",), "the node is kept clear until the replica is there"
    team.holdings.append(Holding("whole", True, "a", Resources(2)))
    assert vacated()["small"] == ()


def test_webhooks_hear_of_an_end_and_of_each_stall_once(storage):
    with webhook(503) as (url, calls), webhook() as (own, own_calls), team_on(storage, webhook=url, price=2) as team:
        enqueue(storage, "good", owner="<!channel>", webhook=own)
        enqueue(storage, "bad")
        enqueue(storage, "waiting", (2, 2))
        for step in range(3):
            team.run(400, every=100)
            team.report("good", progress=str(step))
        team.end("good", "finished", "SUCCEEDED")
        team.end("bad", "failed", error="InputError", message="Row 3, 'the patient has', is bad.")
        team.run()
        wait_for(lambda: not (team.queue.folder / "outbox").files())
    assert sorted((call["name"], call["event"], call["error"]) for call in calls) == [
        ("bad", "failed", "InputError"),
        ("bad", "stalled", None),
        ("good", "finished", None),
    ]
    assert [call["text"] for call in own_calls] == ["raytrain: good (&lt;!channel&gt;) has finished."]
    assert "patient" not in str(calls) and "answered 503" in str(team.said) and "secret" not in str(team.said)
    assert not any(url.encode() in (storage / name).read() for name in storage.files())


def test_a_call_outlives_its_scheduler_and_a_refusal_is_final(storage):
    with webhook(503, 200, 404) as (url, calls):
        with team_on(storage, webhook=url) as team:
            enqueue(storage, "first")
            team.run()
            team.end("first", "finished", "SUCCEEDED")
            team.run(1)
            wait_for(lambda: "Trying again" in str(team.said))
        with team_on(storage, webhook=url) as team:
            wait_for(lambda: calls)
            enqueue(storage, "second", webhook="http://127.0.0..1/")  # no request can be made of that
            team.run()
            team.end("second", "finished", "SUCCEEDED")
            team.run(1)
            wait_for(lambda: "answered 404. Giving up." in str(team.said))
            assert "cannot be called" in str(team.said)
    assert [call["name"] for call in calls] == ["first"] and not (team.queue.folder / "outbox").files()
