"""What a worker holds besides its weights: the account of its losses, its buffers, and its copies on the host."""

import math
import random
from pathlib import Path

import pytest
import torch

import raytrain
from raytrain import InputError
from raytrain.tasks.classification import Classification
from raytrain.training import host_memory
from raytrain.training.progress import Progress
from tests.rigs.project import assert_undisturbed, changed, run
from tests.rigs.threads import ThreadCluster


def spikes_in(losses, deviations=6):
    progress, found = Progress(), []
    for step, loss in enumerate(losses):
        spike = loss > progress.spike_above(deviations)
        progress = progress.after_loss(loss, spike, skipped=spike)
        found += [step] if spike else []
    return found


def test_spikes_stand_out_from_noise_and_a_lasting_rise_is_accepted():
    noise = random.Random(0)
    falling = [3 + 7 * math.exp(-step / 100) + noise.gauss(0, 0.1) for step in range(2000)]
    assert spikes_in(falling) == []
    assert spikes_in([loss + 3 * (step in (700, 703)) for step, loss in enumerate(falling)]) == [700, 703]
    after_a_rise = spikes_in([loss + 3 * (step >= 700) for step, loss in enumerate(falling)])
    assert after_a_rise[:5] == [700, 701, 702, 703, 704] and after_a_rise[-1] < 730


class WithBatchNorm(Classification):
    def own_head(self, config):
        return torch.nn.BatchNorm1d(config.hidden_size)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("fixed", torch.ones(1))
        self.register_buffer("seen", torch.zeros(1))


class WithACounter(Classification):
    def own_head(self, config):
        return Counting()

    def loss(self, model, batch):
        model.own_head.seen += batch.targets
        return super().loss(model, batch)


def test_batch_norm_is_refused_by_check(project):
    with pytest.raises(InputError, match=r"own_head.running_mean changes as it trains.*LayerNorm"):
        raytrain.check(changed(project.job(), task=f"{__name__}:WithBatchNorm"))


def test_any_other_buffer_that_changes_is_refused_at_the_first_step(project):
    with pytest.raises(InputError, match=r"own_head\.seen changes as it trains"):
        run(changed(project.job(), task=f"{__name__}:WithACounter"))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_on_a_host_with_little_memory_the_copies_are_mapped_files(project, monkeypatch):
    monkeypatch.setattr(host_memory, "free_memory", lambda: 1000)
    copy = host_memory.HostMemory(4000).copy_of(values := torch.arange(1000.0).view(10, 100))
    mapping = next(line for line in Path("/proc/self/maps").read_text().splitlines() if "/state-" in line)
    assert copy.equal(values) and mapping.endswith("(deleted)") and " rw-s " in mapping

    job = project.job(train__exact=True, train__eval_every=3, cluster__workers=[1, 2])
    with pytest.raises(raytrain.Stopped):
        run(job, launcher=ThreadCluster(2, stop_at=7))
    result = run(job, launcher=ThreadCluster(2))
    monkeypatch.undo()
    assert_undisturbed(job, result)
