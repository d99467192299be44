import re
import sys

import pytest

from raytrain import InputError
from raytrain.commands.drill import kinds_from
from raytrain.runs.jsonl import each_line
from raytrain.storage import locate
from tests.rigs.background import Command
from tests.rigs.scripted import scripted
from tests.rigs.servers import wait_for


def drill(project, *options, steps, until, **keys):
    """The run crawls until `until(output)` holds, so that it outlasts its faults."""
    slow = project.write("slow", "")
    job = project.job(train__steps=steps, train__eval_every=20, **keys)
    file = project.job_file(scripted(job, slow_while=str(slow)))
    command = [sys.executable, "-m", "raytrain", "drill", file, "--every=0", *options]
    with Command(*command, folder=project.folder) as running:
        wait_for(lambda: running.process.poll() is not None or until(running.output), seconds=3600)
        slow.unlink()
        output = running.ends_with(0)
        assert not running.survivors()
    print(output)
    assert "The two models are the same, byte for byte." in output and "Traceback" not in output
    return output


@pytest.mark.own_cluster
def test_the_drill_kills_a_node_and_shows_the_same_weights(project):
    output = drill(project, "--kills=1", steps=300, until=lambda output: "was lost" in output)
    assert re.search(r"nodes killed +0 +1\b", output) and re.search(r"steps redone +0 +0\b", output)


@pytest.mark.trial
def test_two_workers_go_back_to_their_checkpoint_when_one_is_corrupted(project):
    output = drill(project, "--faults=corrupt", "--count=1", steps=300, until=lambda output: "to redo" in output)
    assert "There is no majority" in output and re.search(r"workers corrupted +0 +1\b", output)


@pytest.mark.trial
def test_islands_with_muon_keep_their_bytes_through_kills(project):
    keys = {"train__islands": {"count": 2, "steps": 10}, "train__optimizer": "muon"}
    output = drill(project, "--kills=2", steps=600, until=lambda output: output.count("was lost") == 2, **keys)
    assert re.search(r"nodes killed +0 +2\b", output) and re.search(r"steps redone +0 +0\b", output)


@pytest.mark.trial
def test_a_storm_of_fifty_faults_of_every_kind(project):
    def all_were_caused_and_overcome(output):
        causes = list(re.finditer(r"killed a node|froze a|made a worker hang|slowed a|flipped a", output))
        return len(causes) == 50 and "3 workers" in output[causes[-1].end() :]

    output = drill(project, "--faults=all", "--count=50", "--nodes=3", steps=3000, until=all_were_caused_and_overcome)
    for what in ("nodes killed", "workers frozen", "workers hung", "workers slowed", "workers corrupted"):
        assert re.search(rf"{what} +0 +10\b", output)
    assert_each_was_found_and_cost_no_step(list(each_line(locate(project.folder / "runs/run-drill-1/events.jsonl"))))


def assert_each_was_found_and_cost_no_step(events):
    """But for a bit that flips just before an evaluation or a save, where any difference sends the run back."""
    hung, diverged, resumed = ([e for e in events if e["event"] == kind] for kind in ("hung", "diverged", "resumed"))
    assert len(hung) == len(diverged) == 10 and all(each["outvoted"] for each in diverged)
    assert len(resumed) == sum(each["went_back"] for each in diverged) < 5


def test_an_unknown_fault_is_named():
    assert kinds_from("Hang, kill") == ["hang", "kill"] and len(kinds_from("all")) == 5
    with pytest.raises(InputError, match=r"no 'frezee'.*freeze"):
        kinds_from("kill,frezee")
