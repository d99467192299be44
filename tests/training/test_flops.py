import io

import numpy as np
import pytest
from rich.console import Console
from torch.utils.flop_counter import FlopCounterMode

from raytrain.cli.live import ConsoleCallback
from raytrain.pipeline.plan import make_plan, materialize
from raytrain.tasks.core.loading import build_model
from raytrain.training.data_loader import StepLoader, phases_of
from raytrain.training.flops import FlopCounter, peak_flops
from tests.rigs.project import lines, run


@pytest.mark.parametrize(("task", "model"), [("mlm", "bert"), ("mlm", "albert"), ("clm", "gpt2")])
def test_the_estimate_is_near_what_torch_counts(project, task, model):
    plan = make_plan(project.job(task, model=model, train__micro_batch=8))
    run_spec, task = materialize(plan)[0], plan.model_spec.task
    module = build_model(plan.job, task, run_spec.model.fetch()).train()
    module.set_attn_implementation("eager")
    step = StepLoader(task, phases_of(run_spec, task, None), 0).make(1)
    batch = step.micro_batch(0)
    with FlopCounterMode(display=False) as counter:
        task.loss(module, batch).backward()
    estimate = FlopCounter.of(module).flops(step.examples, batch.cost, batch.targets)
    assert estimate == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_a_card_is_known_by_the_words_of_its_name():
    names = [
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA A10",
        "NVIDIA L40",
        "Tesla T4",
    ]
    assert [*map(peak_flops, names)] == [989e12, 756e12, 312e12, 125e12, None, 65e12]


def test_the_live_view_shows_the_ideal_time_over_the_real_one(project, monkeypatch):
    monkeypatch.setattr("raytrain.training.loop.peak_of", lambda device, share: 1e10)
    monkeypatch.setattr("raytrain.cli.live._LINE_SECONDS", 0)
    monkeypatch.setattr(ConsoleCallback, "divert", lambda self, log: False)
    job, shown = project.job("clm", [48]), io.StringIO()
    run(job, callback=ConsoleCallback(Console(file=shown), None))
    steps = lines(job)
    share = sum(line["ideal_seconds"] for line in steps[1:]) / np.ptp([line["time"] for line in steps])
    assert f"MFU {round(share, 4):.0%}" in shown.getvalue().splitlines()[-1]
