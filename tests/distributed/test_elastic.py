"""Real workers, gloo groups and models, in threads. Every run is compared with one that had a single worker."""

import threading

import pytest

import raytrain
from raytrain import Stopped, TrainingError
from raytrain.runs.callbacks import Callback
from tests.rigs import corpora, models
from tests.rigs.project import assert_undisturbed, changed, events, folder_of, lines, losses, run, sizes
from tests.rigs.scripted import scripted
from tests.rigs.threads import ThreadCluster, Worker, once, together, until_someone_joins


@pytest.fixture
def job(project, monkeypatch):
    # Small chunks give each worker some of an evaluation.
    monkeypatch.setattr("raytrain.data.preparation.encoding.EVALUATION_CHUNK", (12, 10_000))
    train = {"steps": 24, "batch_size": 10, "micro_batch": 3, "lr": 3e-3, "exact": True, "eval_every": 8}
    return project.job(rows=(51, 30, 5), train=train, cluster__workers=[1, 4], checkpoint__every=6)


@pytest.mark.parametrize(
    ("task", "workers", "exact"), [("classification", 2, True), ("clm", 4, True), ("ner", 3, False), ("mlm", 3, False)]
)
def test_any_worker_count_gives_the_same_model(project, task, workers, exact):
    job = project.job(task, (49, 5, 5), train__exact=exact, cluster__workers=workers)  # an epoch ends with one row
    result = run(job, launcher=ThreadCluster(workers))
    assert sizes(job) == [workers]
    if exact:
        assert_undisturbed(job, result)
    else:
        alone = changed(job, name="alone", cluster__workers=1)
        run(alone)
        assert losses(job) == pytest.approx(losses(alone), abs=1e-4)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("point", ["work", "backward", "before exchange", "after exchange", "evaluation"])
def test_a_kill_at_any_point(job, point, rank, monkeypatch):
    monkeypatch.setattr("raytrain.training.engines.gradients.BUCKET_VALUES", 5000)
    result = run(job, launcher=ThreadCluster(3, once(point, Worker.die, rank, step=3)))
    assert sizes(job) == [3, 2] and result.preemptions == 1
    assert_undisturbed(job, result)


def test_an_exchange_that_succeeds_on_some_and_fails_on_others(job):
    cluster = ThreadCluster(3, once("after exchange", Worker.abort, rank=0, step=4))
    result = run(job, launcher=cluster)
    assert sum("paused" in line for line in lines(job)) == 1
    assert_undisturbed(job, result)


def test_a_kill_in_the_middle_of_a_save(job):
    result = run(job, launcher=ThreadCluster(2, once("save", Worker.die), pace=0.02))
    assert sizes(job) == [2, 1] and events(job, "saved")[0]["step"] <= 12
    assert_undisturbed(job, result)


def test_four_workers_then_three_one_and_two(job):
    def with_a_neighbour(worker):
        next(other for other in worker.cluster.workers if other is not worker and not other.dead).die()
        worker.die()

    script = together(once("work", Worker.die, 0, 4), once("work", with_a_neighbour, 0, 9), until_someone_joins(14))
    result = run(job, launcher=ThreadCluster(4, script))
    assert sizes(job) == [4, 3, 1, 2]
    assert_undisturbed(job, result)


@pytest.mark.parametrize("rank", [0, 2], ids=["sender", "newcomer"])
def test_a_kill_in_the_middle_of_a_transfer(job, rank):
    result = run(
        job, launcher=ThreadCluster(2, together(until_someone_joins(10), once("transfer", Worker.die, rank, size=3)))
    )
    assert sizes(job) == [2] and result.preemptions == 1
    assert_undisturbed(job, result)


def test_rank_0_freezes_and_wakes_up(job):
    def freeze(worker):
        worker.freeze_until(lambda: worker.cluster.run_writer.status.step >= 13)

    def wait_for_it(worker):
        worker.heartbeat.wait_until(lambda worker_state: worker_state.reply.end, 30)

    script = together(once("before exchange", freeze, 0, 5), once("work", wait_for_it, step=14))
    result = run(job, launcher=ThreadCluster(2, script))
    assert sizes(job) == [2, 1, 2]
    assert_undisturbed(job, result)


def test_a_slow_step_is_not_a_death(job):
    result = run(job, launcher=ThreadCluster(2, once("work", lambda _: threading.Event().wait(4), step=5)))
    assert sizes(job) == [2] and not any("paused" in line for line in lines(job)) and result.preemptions == 0


def test_the_loss_of_the_coordinator(job):
    script = once("work", lambda worker: worker.cluster.restart_coordinator(), step=7)
    assert_undisturbed(job, run(job, launcher=ThreadCluster(2, script, pace=0.02)))


def test_when_all_have_notice_a_newcomer_goes_on_from_their_save(job):
    def notice_to_all(worker):
        for each in worker.cluster.workers:
            each.give_notice()

    class Replacing(Callback):
        def on_event(self, event):
            if event.kind == "left" and len(cluster.workers) == 2:
                cluster.add()

    cluster = ThreadCluster(2, once("work", notice_to_all, step=1), pace=0.05)
    result = run(job, Replacing(), cluster)
    assert len(events(job, "left")) == 2 and len(events(job, "resumed")) == 1
    assert_undisturbed(job, result)


def test_below_the_minimum_the_run_saves_waits_and_says_why(job):
    job, seen = changed(job, cluster__workers=[2, 4]), []

    class Waiting(Callback):
        def on_status(self, status):
            if status.state == "waiting" and status.checkpoint_step and not seen:
                seen.extend([status, raytrain.status(folder_of(job))])
                cluster.add()

    cluster = ThreadCluster(2, once("work", Worker.die, step=3))
    result = run(job, Waiting(), cluster)
    assert (seen[0].checkpoint_step, seen[1].state, seen[1].message) == (3, "waiting", "need 2, have 1")
    assert_undisturbed(job, result)


@pytest.mark.parametrize("point", ["work", "evaluation"])
def test_a_stop_saves_and_another_worker_count_resumes(job, point):
    def stop(worker):
        worker.cluster.stopping = True
        worker.heartbeat.wait_until(lambda worker_state: worker_state.reply.end, 30)

    with pytest.raises(Stopped, match=f"checkpoint is at step {8 if point == 'evaluation' else '[45]'};"):
        run(job, launcher=ThreadCluster(2, once(point, stop, step=3)))
    assert_undisturbed(job, run(job, launcher=ThreadCluster(3)))


@pytest.mark.parametrize("exact", [True, False])
def test_nan_on_one_worker_skips_the_step_on_all(project, exact):
    job = scripted(project.job(train__exact=exact, cluster__workers=2), nan_at=[17])  # four passes to a step
    result = run(job, launcher=ThreadCluster(2))
    assert result.steps_skipped == 1 and [line["step"] for line in lines(job) if line.get("skipped")] == [5]
    assert losses(job)[4] is None and all(losses(job)[5:]) and result.metrics["test"]["loss"] < 2


def test_an_error_that_repeats_stops_the_run_and_is_shown_once(project):
    rows = [*corpora.classification(47), {"text": "!", "label": "law"}]
    job = scripted(project.job(rows=[rows]), poison=models.wordpiece().convert_tokens_to_ids("!"))
    with pytest.raises(TrainingError, match="The same error came twice") as error:
        run(changed(job, cluster__workers=[1, 2]), launcher=ThreadCluster(2))
    assert str(error.value).count("Traceback") == 1 and "this row cannot be learnt" in str(error.value)


def test_an_exchange_in_16_bits_only_rounds(project):
    job, alone = project.job(cluster__workers=2, train__exchange="bf16"), project.job(name="alone")
    run(job, launcher=ThreadCluster(2))
    run(alone)
    assert sizes(job) == [2] and losses(job) == pytest.approx(losses(alone), abs=2e-3)
    assert lines(job)[0]["grad_norm"] != pytest.approx(lines(alone)[0]["grad_norm"], rel=1e-6)
