"""The choice of a strategy, and a third one that nothing in raytrain knows of but for its line in the registry."""

import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from raytrain import InputError
from raytrain.cluster.launcher import train_settings
from raytrain.commands.diagnosis import judge_memory
from raytrain.commands.drill import run_drill
from raytrain.distributed import strategies
from raytrain.distributed.elastic_worker import ElasticWorker
from raytrain.distributed.membership import Membership
from raytrain.distributed.messages import HeartbeatReply
from raytrain.distributed.strategies import strategy_for
from raytrain.distributed.strategies.base import Scaling, Strategy
from raytrain.pipeline.plan import make_plan
from raytrain.runs.callbacks import Callback
from raytrain.training.engines.replicated import ReplicatedEngine
from raytrain.training.loop import Trainer
from tests.rigs.gang import PipeContext, serve
from tests.rigs.project import changed, run, weights
from tests.rigs.worker_group import LocalWorkerGroup

used = set()


class ThirdEngine(ReplicatedEngine):
    def update(self, *arguments):
        used.add("engine")
        return super().update(*arguments)


class ThirdWorker(ElasticWorker):
    def serve(self):
        used.add("worker")
        super().serve()


class ThirdMachine(Membership):
    def on_heartbeat(self, heartbeat, now):
        used.add("state machine")
        super().on_heartbeat(heartbeat, now)


class ThirdStrategy(Strategy):
    lost_worker_costs_steps = False
    uses_idle_workers = True
    can_train_in_process = True
    drill_faults = ("kill", "slow")

    def applies_to(self, job):
        return job.name == "third"

    def scaling(self, cluster):
        return Scaling(cluster.workers[1] // 2, (1, 2), on_one_node=False, placement_seconds=7)

    def make_state_machine(self, min_workers, max_workers, now):
        return ThirdMachine(min_workers, max_workers, now, first_generation=1)

    def engine(self):
        return ThirdEngine

    def make_worker(self, run_spec, heartbeat, context):
        return ThirdWorker(Trainer(run_spec, context.device(), self.engine()), heartbeat, context.host, "gloo")


class OneThread(LocalWorkerGroup):
    """A launcher whose one worker is whatever the job's strategy makes."""

    @contextmanager
    def __call__(self, job, show_worker_output):
        try:
            yield job.with_values("cluster", threads=1), self.train
        finally:
            self.over = True
            self._thread.join(30)

    def launch(self):
        self._thread = threading.Thread(target=serve, args=[self.run_spec, PipeContext(), self._send], daemon=True)
        self._thread.start()

    def _send(self, heartbeat):
        return HeartbeatReply(release=True) if self.over else self.ask("heartbeat", heartbeat)


@pytest.fixture
def job(project, monkeypatch):
    monkeypatch.setattr(strategies, "STRATEGIES", [f"{__name__}:ThirdStrategy", *strategies.STRATEGIES])
    used.clear()
    return project.job(name="third", train__steps=3, train__exact=True)


def test_a_third_strategy_trains_with_its_own_parts(job):
    run(plain := changed(job, name="plain"))
    assert not used
    run(job, launcher=OneThread())
    assert used == {"engine", "worker", "state machine"} and weights(job) == weights(plain)


def test_a_run_in_this_process_has_the_strategys_engine(job):
    run(job)
    assert used == {"engine"}


def test_the_plan_the_doctor_and_the_drill_ask_the_strategy(job):
    job = changed(job, cluster__workers=[1, 12])
    assert [make_plan(each).job.cluster.workers for each in (job, changed(job, name="plain"))] == [(1, 12), (1, 4)]
    assert "for 6 replicas," in judge_memory(job, 64 * 10**9, 64 * 10**9)[0].message
    with pytest.raises(InputError, match=r"'hang' cannot be drilled on this job\. Those that can are: kill,slow"):
        run_drill(job, Callback(), 2, 1, 10, ["kill", "hang"])


def test_a_drill_of_zero_is_refused(project):
    with pytest.raises(InputError, match=r"Add train\.zero=0"):
        run_drill(project.job(train__zero=1), Callback(), 2, 1, 10)


@pytest.mark.parametrize(
    ("zero", "cluster", "expected"),
    [
        (0, {"workers": [2, 8], "replica": 2}, (4, 2, "STRICT_PACK", "600")),
        (2, {"workers": [2, 8], "replica": 2}, (1, (2, 8), "PACK", "5")),
        (2, {"workers": 3}, (1, 3, "PACK", "5")),
    ],
)
def test_what_ray_train_is_asked_for(project, zero, cluster, expected):
    from raytrain.cluster.compat.train import make_trainer

    job = project.job(train__zero=zero, cluster=cluster | {"gpus": 0})
    scaling = strategy_for(job).scaling(job.cluster)
    config = make_trainer(job.name, lambda: None, job.cluster, scaling, launcher=None).scaling_config
    timeout = train_settings(scaling)["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"]
    assert (scaling.runs, config.num_workers, config.placement_strategy, timeout) == expected


def test_choosing_a_strategy_and_reading_its_facts_imports_nothing_heavy():
    program = """
import pickle, sys
from raytrain.config.loading import job_from
from raytrain.distributed.strategies import strategy_for

for zero in (0, 3):
    job = job_from({"name": "a", "task": "mlm", "model": "m", "data": {"train": "t"}, "train": {"zero": zero}})
    strategy = pickle.loads(pickle.dumps(strategy_for(job)))
    strategy.scaling(job.cluster)
    strategy.make_state_machine(1, 2, 0.0).tick(1.0)
    print(type(strategy).__name__, strategy.lost_worker_costs_steps, strategy.uses_idle_workers)
print(sorted({"torch", "deepspeed", "ray"} & sys.modules.keys()))
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == ["ElasticStrategy False False", "ZeroStrategy True True", "[]"]
