"""A real disk fills under the real command, at seeded instants of each phase of a job that trains and then exports."""

import json
import random
import re
import shutil
import time

import pytest

from raytrain.runs import manifest
from tests.rigs.project import Project
from tests.rigs.small_disk import small_disk

pytestmark = pytest.mark.trial

# Each phase lasts from when its first pattern is matched in the storage until its second is.
PHASES = {
    "preparation": (".cache", "run/tuned/job.yaml"),
    "training": ("run/tuned/tensorboard", "run/tuned/checkpoints/step-*030-*"),
    "saving": ("run/tuned/checkpoints/step-*020-*", "run/tuned/checkpoints/step-*020-*/manifest.json"),
    "the final model": ("run/tuned/checkpoints/step-*030-*", "run/tuned/result.json"),
    "the export": ("run/release/job.yaml", "run/release/result.json"),
}
OUTPUTS = ("tuned/model/model.safetensors", "release/model/model.safetensors", "release/model/model.onnx")


class Rehearsal:
    """The job, with what an undisturbed run of it made and how long each phase took."""

    def __init__(self, disk, project):
        self.disk, self.storage = disk, disk.seen / "runs"
        train = {"steps": 30, "batch_size": 8, "micro_batch": 2, "lr": 3e-3, "eval_every": 10, "exact": True}
        job = project.job(rows=(2000, 30, 30), storage=str(disk.path / "runs"), train=train, checkpoint__every=10)
        tree = project.staged(job, tuned={}, release={"export": {"max_drop": 1}})
        tree["task"] = "tests.rigs.small_disk:Chatty"
        self.command, seen = ["run", str(project.write("job.yaml", json.dumps(tree)))], {}

        def watch(is_over):
            while not is_over():
                for pattern in {pattern for ends in PHASES.values() for pattern in ends} - set(seen):
                    if self.has(pattern):
                        seen[pattern] = time.monotonic()
                time.sleep(0.002)

        status, output = disk.run(self.command, False, watch)
        assert status == 0, output
        self.seconds = {phase: seen[end] - seen[start] for phase, (start, end) in PHASES.items()}
        self.expected = self.made()

    def has(self, pattern):
        try:
            return any(self.storage.glob(pattern))
        except FileNotFoundError:
            return False

    def made(self):
        lines = (self.storage / "run/tuned/metrics.jsonl").read_text().splitlines()
        losses = [(line["step"], line["loss"]) for line in map(json.loads, lines)]
        return losses, [(self.storage / "run" / name).read_bytes() for name in OUTPUTS]

    def fill_during(self, phase, share, stays_full, on_ray):
        """With `stays_full`, any space that the run frees is taken too, as by a neighbour who is still writing."""

        def fill(is_over):
            while not (is_over() or self.has(PHASES[phase][0])):
                time.sleep(0.001)
            time.sleep(max(share * self.seconds[phase], 0))
            self.disk.fill()
            self.came_late = self.has(PHASES[phase][1])
            while stays_full and not is_over():
                self.disk.fill()
                time.sleep(0.001)

        self.disk.make_room()
        shutil.rmtree(self.storage, ignore_errors=True)
        return self.disk.run(self.command, on_ray, fill)


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("full")
    with small_disk(folder, megabytes=48) as disk:
        yield Rehearsal(disk, Project(folder, models))


def check_an_instant(rehearsal, phase, seed, on_ray):
    share, stays_full = random.Random(seed).random(), seed % 2 == 1
    for _ in range(1 if on_ray else 6):  # a run that is quicker than the first may have left the phase by then
        status, output = rehearsal.fill_during(phase, share, stays_full, on_ray)
        assert "Traceback" not in output, output
        if status == 0:  # or it made room for itself, as an export does when it deletes its trace
            assert rehearsal.made() == rehearsal.expected
        elif not rehearsal.came_late:
            break
        share /= 3
    assert status == 1 and output.count("Error: ") == 1 and "Traceback" not in output, output
    error = output[output.index("Error: ") :]
    print(f"{phase}, {share:.0%} in: {error}")
    assert re.fullmatch(r"Error: Cannot write .*(No space left|disk is full).*\n.*Free some space.*\n", error), output
    if named := re.search(r"checkpoint is at step (\d+)", error):
        folder = max((rehearsal.storage / "run/tuned/checkpoints").glob("*/manifest.json")).parent
        assert manifest.step_of(folder.name) == int(named[1]) and manifest.verify(folder)
    elif not rehearsal.has("run/tuned/result.json"):
        assert not rehearsal.has("run/tuned/checkpoints/*/manifest.json"), error

    rehearsal.disk.make_room()
    status, output = rehearsal.disk.run(rehearsal.command, on_ray)
    assert status == 0 and "Traceback" not in output and "Waiting up to" not in output, output
    assert rehearsal.made() == rehearsal.expected
    assert not [
        *rehearsal.storage.rglob("*.tmp"),
        *rehearsal.storage.rglob("*.draft"),
        *rehearsal.storage.rglob(".drafts"),
    ]


@pytest.mark.parametrize("seed", range(20))
def test_with_no_cluster(rehearsal, seed):
    check_an_instant(rehearsal, list(PHASES)[seed % len(PHASES)], seed, on_ray=False)


@pytest.mark.parametrize(("phase", "seed"), [("training", 21), ("saving", 22)])
def test_on_ray(rehearsal, phase, seed):
    check_an_instant(rehearsal, phase, seed, on_ray=True)
