"""Real workers, gloo groups and models, in threads, with a worker that hangs, lags, lies or cannot join."""

import threading
import time

import pytest
import torch

from raytrain import Stopped, StorageError, TrainingError
from raytrain.distributed.backends import Gloo
from raytrain.tasks.classification import Classification
from raytrain.training import finish, integrity, loop
from tests.rigs.project import Recorder, assert_undisturbed, changed, events, lines, losses, run, sizes, weights
from tests.rigs.threads import ThreadCluster, Worker, once, together, until_someone_joins


@pytest.fixture
def job(project):
    train = {"steps": 16, "batch_size": 12, "micro_batch": 2, "lr": 3e-3, "exact": True, "eval_every": 8}
    return project.job(rows=(48, 12, 5), train=train, cluster__workers=[1, 3], checkpoint__every=4)


def assert_same_model(job):
    alone = changed(job, name="alone", cluster={})
    run(alone)
    assert losses(job) == losses(alone) and weights(job) == weights(alone)


def until_saved(step):
    def wait(worker):
        while worker.cluster.run_writer.status.checkpoint_step < step:
            time.sleep(0.01)

    return wait


@pytest.mark.parametrize(("point", "rank"), [("backward", 0), ("evaluation", 0)])
def test_a_hung_worker_is_replaced_and_the_status_says_so(job, point, rank, monkeypatch):
    monkeypatch.setattr("raytrain.training.engines.gradients.BUCKET_VALUES", 5000)
    monkeypatch.setattr("raytrain.distributed.failure_detector.HUNG_SECONDS", 3.0)
    monkeypatch.setattr("raytrain.distributed.health_warnings._MIN_STALL_SECONDS", 1.0)
    callback = Recorder()
    result = run(job, callback, ThreadCluster(2, once(point, Worker.hang, rank, step=9)))
    assert len(events(job, "hung")) == 1 and result.preemptions == 1
    stalled = [status for status in callback.statuses if status.message.startswith("no step for")]
    assert stalled and not any(status.tokens_per_second for status in stalled)
    assert_undisturbed(job, result)


def test_a_stop_saves_while_a_worker_hangs(job, monkeypatch):
    def hang_and_stop(worker):
        worker.cluster.stopping = True
        worker.hang()

    monkeypatch.setattr("raytrain.distributed.failure_detector.HUNG_SECONDS", 3.0)
    with pytest.raises(Stopped, match="checkpoint is at step 6;"):
        run(job, launcher=ThreadCluster(2, once("work", hang_and_stop, rank=0, step=6)))
    assert_undisturbed(job, run(job))


def test_a_slow_worker_gets_less_and_the_bytes_are_the_same(job):
    cluster = ThreadCluster(2, once("work", lambda worker: setattr(worker.stopwatch, "slowness", 5), rank=1))
    result = run(job, launcher=cluster)
    slow, fast = sorted((each.stopwatch for each in cluster.workers), key=lambda each: -each.slowness)
    assert sizes(job) == [2] and slow.tokens[0] > fast.tokens[0] / 2 and sum(slow.tokens[3:]) < sum(fast.tokens[3:]) / 4
    assert_undisturbed(job, result)


def test_a_worker_collates_only_its_own_micro_batches(job, monkeypatch):
    calls, collate = [], Classification.collate
    monkeypatch.setattr(Classification, "collate", lambda *given: calls.append(1) or collate(*given))
    run(changed(job, cluster__workers=3), launcher=ThreadCluster(3))
    assert len(calls) == 16 * 6 + 2 * 6, "but for the first step, whose targets each worker counts for itself"


@pytest.mark.parametrize("kind", ["weights", "exp_avg"])
def test_of_three_workers_the_corrupt_one_is_outvoted_and_nothing_is_redone(job, kind):
    corrupted, callback = [], Recorder()
    script = once("work", lambda worker: (worker.corrupt(kind), corrupted.append(worker.name)), rank=0, step=5)
    result = run(job, callback, ThreadCluster(3, script))
    assert [line["nodes"] for line in events(job, "diverged")] == [[f"node-{corrupted[0]}"]]
    assert f"The one on node node-{corrupted[0]} was outvoted" in callback.warnings[-1]
    assert_undisturbed(job, result)


@pytest.mark.parametrize(("step", "saved"), [(2, 0), (6, 4)])
def test_two_workers_that_disagree_go_back_to_the_checkpoint(job, step, saved):
    script = once("work", lambda worker: (until_saved(saved)(worker), worker.corrupt()), rank=0, step=step)
    result = run(job, launcher=ThreadCluster(2, script))
    assert [line["went_back"] for line in events(job, "diverged")] == [True] and result.steps_redone == step - saved
    assert_same_model(job)


@pytest.mark.parametrize(("kind", "point", "step"), [("best", "work", 9), ("weights", "evaluation", 16)])
def test_what_no_step_reveals_is_found_before_it_is_saved_or_exported(job, kind, point, step):
    script = once(point, lambda worker: (until_saved(8)(worker), worker.corrupt(kind)), rank=0, step=step)
    assert run(job, launcher=ThreadCluster(2, script)).steps_redone and len(events(job, "diverged")) == 1
    assert_same_model(job)


def test_a_newcomer_agrees_with_workers_that_have_frozen_layers_and_best_weights(job):
    job = changed(job, train={"steps": 6, "eval_every": 1, "unfreeze": 5, "exact": True})
    result = run(job, launcher=ThreadCluster(1, until_someone_joins(2)))
    assert sizes(job) == [1, 2] and not events(job, "diverged")
    assert_undisturbed(job, result)


def computing_wrongly(worker):
    """As a bad card would: its weights are right, and its gradient is a little off."""
    worker.model.bert.embeddings.register_forward_hook(lambda module, inputs, output: output * 1.05)


@pytest.mark.parametrize("exact", [True, False])
def test_an_audit_catches_a_worker_that_computes_wrongly(job, exact):
    job, bad = changed(job, cluster__audit=0.01, train__exact=exact), []

    def spoil(worker):
        until_saved(4)(worker), computing_wrongly(worker), bad.append(f"node-{worker.name}")

    result = run(job, launcher=ThreadCluster(3, once("work", spoil, rank=1, step=5)))
    (found,) = events(job, "diverged")
    assert (found["cause"], found["nodes"], found["went_back"]) == ("audit", bad, True) and result.steps_redone >= 3
    run(alone := changed(job, name="alone", cluster={}))
    assert losses(job) == pytest.approx(losses(alone), abs=0 if exact else 1e-5)
    assert not exact or weights(job) == weights(alone)


def test_audits_at_every_step_change_nothing(project):
    job = project.job("retrieval", (24, 4), train__steps=4, train__exact=True, cluster={"workers": 2, "audit": 1})
    assert_undisturbed(job, run(job, launcher=ThreadCluster(2)))


def test_workers_on_different_hardware_may_differ_by_rounding_and_no_more(job, monkeypatch):
    def scale(factor):
        return lambda worker: worker.model.classifier.weight.data.mul_(factor)

    monkeypatch.setattr(integrity, "hardware_of", lambda device: threading.current_thread().name)
    run(job, launcher=ThreadCluster(3, together(once("work", scale(1 + 1e-6), 1, 2), once("work", scale(2), 2, 9))))
    assert [line["step"] >= 8 for line in events(job, "diverged")] == [True]


def test_a_newcomer_that_cannot_load_is_dropped_and_the_run_goes_on(job):
    def full_disk(worker):
        if worker.name == "w1":
            raise StorageError("Cannot write /cache: No space left on device.")

    cluster, callback = ThreadCluster(1, until_someone_joins(3)), Recorder()
    cluster.loading = full_disk
    result = run(job, callback, cluster)
    assert sizes(job) == [1, 2] and cluster.avoided == {"node-w1"}
    assert "could not join: StorageError: Cannot write /cache: No space left" in callback.warnings[-2]
    assert_undisturbed(job, result)


def test_a_newcomer_with_half_a_state_and_no_checkpoint_starts_from_the_first_weights(job):
    job = changed(job, checkpoint__every=100)
    script = together(until_someone_joins(3), once("transfer", Worker.die, rank=0, size=2))
    assert run(job, launcher=ThreadCluster(1, script)).steps_redone >= 3
    assert_same_model(job)


@pytest.fixture
def _wrong_interface(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nosuch0")
    monkeypatch.setattr("raytrain.distributed.connectivity._ATTEMPTS", 3)


@pytest.mark.usefixtures("_wrong_interface")
def test_workers_that_cannot_connect_stop_the_run_with_the_reason(job):
    with pytest.raises(TrainingError, match=r"cannot connect to each other: .*nosuch0(.|\n)*GLOO_SOCKET_IFNAME"):
        run(changed(job, cluster__workers=2), launcher=ThreadCluster(2))


@pytest.mark.usefixtures("_wrong_interface")
def test_a_run_that_can_do_with_one_worker_warns_and_goes_on(job):
    callback = Recorder()
    result = run(job, callback, ThreadCluster(2))
    assert sizes(job) == [1] and "nosuch0" in callback.warnings[-1]
    assert "1 more cannot connect" in {status.message for status in callback.statuses}
    assert_undisturbed(job, result)


def test_an_export_may_outlast_the_limit_of_a_collective(job, monkeypatch):
    exports, export, waited, all_reduce = [], finish.save_final_model, [], Gloo.all_reduce

    def slowly(*given):
        exports.append(time.monotonic())
        time.sleep(1)
        return export(*given)

    def timed(*given):
        began = time.monotonic()
        all_reduce(*given)
        waited.append((began, time.monotonic()))

    monkeypatch.setattr(finish, "save_final_model", slowly)
    monkeypatch.setattr(Gloo, "all_reduce", timed)
    run(changed(job, train__steps=2), launcher=ThreadCluster(2))
    (began,) = exports
    assert waited and not any(start < began + 1 < end for start, end in waited), "nobody waited in a collective"


def test_a_spike_is_skipped_by_every_worker_and_again_after_a_resume(project, monkeypatch):
    loss = Classification.loss
    spiking = {loop.derive_seed(0, "dropout", 26, number) for number in range(4)}
    monkeypatch.setattr(
        Classification, "loss", lambda *given: loss(*given) * (9 if torch.initial_seed() in spiking else 1)
    )
    keys = {"train__steps": 28, "train__exact": True, "train__keep_best": False, "cluster__workers": [1, 2]}
    job, plain = project.job(train__skip_spikes=5, **keys), project.job(name="plain", **keys)
    with pytest.raises(Stopped):
        run(job, launcher=ThreadCluster(2, stop_at=21))
    result = run(job, launcher=ThreadCluster(2))
    assert result.steps_skipped == 1 and [line["step"] for line in lines(job) if line.get("skipped")] == [26]
    assert_undisturbed(job, result)
    assert run(plain).steps_skipped == 0 and weights(plain) != weights(job)
    assert [(line["step"], line["skipped"]) for each in (job, plain) for line in events(each, "spike")] == [
        (26, True),
        (26, False),
    ]
