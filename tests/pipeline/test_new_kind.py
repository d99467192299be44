"""A new kind of stage is one file and one line. The first of these files is the example in `stages/base.py`."""

import json
import pickle
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import raytrain
from raytrain import InputError, Job, Stopped
from raytrain.cli.tables import show_check, show_result
from raytrain.config.loading import dump_job, job_from, parse_job
from raytrain.config.stage_kinds import STAGES
from raytrain.config.stages import jobs_from
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.pipeline.plan import materialize, plan_for
from raytrain.pipeline.runner import execute_run
from raytrain.pipeline.signals import StopSignal
from raytrain.pipeline.stages import base
from raytrain.runs.callbacks import Callback
from tests.rigs.project import Recorder, changed, run

CENSUS = textwrap.dedent(re.search(r"^    import json\n(    .*\n|\n)+", base.__doc__, re.MULTILINE)[0])
TALLY = """
from raytrain.config.stage_kinds import StageSection
from raytrain.data.io.sources import find_sources
from raytrain.pipeline.stages.base import Stage, StageResult


class Tally(StageSection):
    file_keys = ("also",)
    job_keys = ("data",)

    also: tuple[str, ...]


class TallyStage(Stage[Tally]):
    Options = Tally

    def run(self, context):
        context.check_stop()
        sources = find_sources([*self.job.data.train, *self.options.also], self.job.data.root)
        return StageResult(report={each.path.name: each.path.stat().st_size for each in sources})
"""
CLONE = """
from raytrain.config.stage_kinds import ModelStageSection
from raytrain.pipeline.stages.base import Stage, StageResult


class Clone(ModelStageSection):
    output = "model"
    zeroed: str = ""


class CloneStage(Stage[Clone]):
    Options = Clone

    def run(self, context):
        model = context.open_model()
        module = model.torch_module("cpu")
        if self.options.zeroed:
            module.get_parameter(self.options.zeroed).data.zero_()
        context.write_model(module, like=model)
        return StageResult("cloned")
"""


@pytest.fixture(autouse=True)
def _registered(project, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    for kind, source in {"census": CENSUS, "tally": TALLY, "clone": CLONE}.items():
        project.write(f"{kind}_stage.py", source)
        monkeypatch.setitem(STAGES, kind, f"{kind}_stage:{kind.title()}Stage")


@pytest.fixture
def census(project):
    """A job file whose only stage is a census of a model that lies beside it."""
    run(project.job(name="tuned", train__steps=1))
    return project.write("sizes.yaml", "storage: runs\ncensus: {model: runs/tuned, largest: 2}\n")


def run_all(tree, overrides=(), callback=None):
    return run_jobs(jobs_from(tree, overrides), callback or Recorder(), in_this_process)


def test_alone(project, census, capsys):
    assert len(CENSUS.strip().splitlines()) <= 32
    found = raytrain.check(census)
    assert (found.kind, found.summary) == ("census", "It will list the 2 largest tensors.")

    result = raytrain.run(census)
    sizes = json.loads(Path(result.output, "sizes.json").read_text())
    assert result.output == str(project.folder / "runs/sizes/output")
    assert result.summary == f"{sum(sizes.values()):,} weights"
    assert list(result.report.values()) == sorted(sizes.values(), reverse=True)[:2]
    assert json.loads(Path(result.folder, "result.json").read_text())["report"] == result.report
    (parent,) = result.provenance["parents"]["models"]
    assert parent["source"] == str(project.folder / "runs/tuned") and parent["weights"]
    assert raytrain.status(census).state == "finished"

    show_check(found), show_result(result)
    shown = capsys.readouterr().out
    assert "sizes is ready: the census stage. It will list" in shown and f"sizes finished: {result.summary}" in shown
    assert f"{max(sizes.values()):,}" in shown and "Output: " in shown

    assert run_all(Path(result.folder, "job.yaml"), callback=(heard := Recorder())) == result and not heard.statuses


def test_a_changed_key_or_model_is_refused_and_a_moved_model_is_not(project, census):
    first = raytrain.run(census)
    with pytest.raises(InputError, match=r"census\.largest was 2 and is now 5"):
        raytrain.run(census, ["census.largest=5"])
    other = run(project.job(name="other", train__steps=2))
    with pytest.raises(InputError, match=r"what census\.model names has changed"):
        raytrain.run(census, {"census.model": other.model})
    with pytest.raises(InputError, match="its kind was census and is now clone"):
        raytrain.run(census, {"census": None, "clone.model": other.model})
    moved = (project.folder / "runs/tuned").rename(project.folder / "moved")
    assert raytrain.run(census, {"census.model": moved}) == first


def test_after_a_stop(census):
    stop = StopSignal()
    callback = Recorder()
    callback.on_status = lambda status: status.message == "counting" and stop.send()
    run_spec, inputs = materialize(plan_for(job_from(census)))
    with pytest.raises(Stopped):
        execute_run(run_spec, inputs, callback, in_this_process, stop)
    assert raytrain.status(census).state == "stopped" and not (run_spec.run / "output").files()
    assert Path(raytrain.run(census).output, "sizes.json").is_file()


def test_among_other_stages(project):
    tree = project.staged(
        project.job(train__steps=1),
        tuned={},
        copy={"clone": None},
        sizes={"census": None},
        again={"model": "@copy"},
        bytes={"tally": {"also": ["@sizes"]}},
    )
    found = raytrain.check(tree)
    assert [each.kind for each in found.stages.values()] == ["training", "clone", "census", "training", "tally"]
    assert found.stages["again"].steps == 1  # it was planned on a stand-in for the copy

    stages = run_all(tree).stages
    assert stages["sizes"].provenance["parents"]["models"][0]["source"] == stages["copy"].model == stages["copy"].output
    assert stages["again"].provenance["parents"]["model"]["source"] == stages["copy"].model
    assert list(stages["bytes"].report) == ["train.jsonl", "sizes.json"]
    assert json.loads(Path(stages["bytes"].output, "report.json").read_text()) == stages["bytes"].report
    with pytest.raises(InputError, match=r"sizes holds a different run:\n  census\.largest"):
        run_all(tree, ["stages.sizes.census.largest=1"])


def test_files_count_by_their_content(project, bucket):
    project.write("texts.txt", "one\n")
    extra = project.write("extra.txt", "two\n")
    file = project.write("count.yaml", f"storage: {bucket}\ndata: {{train: texts.txt}}\ntally: {{also: [extra.txt]}}")
    assert job_from(file).tally.also == (str(extra),)
    first = raytrain.run(file)
    assert first.output == f"{bucket}/count/output" and len(first.provenance["files"]) == 2
    assert raytrain.run(file, {"tally.also": [str(project.write("copy.txt", "two\n"))]}) == first
    with pytest.raises(InputError, match="what data names has changed"):
        raytrain.run(file, ["data.encoding=latin-1"])
    extra.write_text("three\n")
    with pytest.raises(InputError, match=r"what tally\.also names has changed"):
        raytrain.run(file)
    with pytest.raises(InputError, match=r"gone\.txt"):
        raytrain.check(file, ["tally.also=[gone.txt]"])


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("census: {model: a/b, largest: 0}", r"census\.largest: input should be greater than 0, not 0\."),
        ("census: {model: a/b, larget: 1}", r"unknown key census\.larget\. Did you mean census\.largest\?"),
        ("censsu: {model: a/b}", r"task is required[\s\S]*unknown key censsu\. Did you mean census\?"),
        ("census: {}", r"census\.model is required"),
        ("census: 3", "census: expected keys and values"),
        ("tally: {also: [a]}", "data"),
        ("census: {model: a/b}\ncorpus: {}", "corpus and census are both set"),
        ("data: {train: a}\nstages: {a: {tally: }}", r"stage a: tally\.also is required"),
        ("stages: {a: {census: {model: '@b'}}}", "names the stage b, which does not exist"),
        ("stages: {a: {census: {model: a/b}}, b: {census: }}", "names the stage a, which makes no model"),
        (
            "data: {train: a}\nstages: {a: {tally: {also: ['@a']}}}",
            r"tally\.also names the stage a, which does not come",
        ),
    ],
)
def test_mistakes_are_told_in_the_words_of_the_job_file(project, keys, said):
    with pytest.raises(InputError, match=said):
        jobs_from(project.write("a.yaml", keys))


def test_the_section_is_part_of_its_job_and_of_no_other(project):
    job = job_from({"census": {"model": "a/b"}})
    assert (job.kind, job.census.largest, job.model, job.trains) == ("census", 3, "a/b", False)
    assert parse_job(dump_job(job), "") == Job.model_validate(job.model_dump()) == job
    assert pickle.loads(pickle.dumps(job)) == job != changed(job, census__largest=4)  # as Ray sends it to an actor
    assert "census" not in dump_job(project.job(census=None))


def test_reading_a_job_needs_no_torch(project):
    script = (
        "import sys; from raytrain.config.stage_kinds import STAGES; from raytrain.config.stages import jobs_from\n"
        "STAGES['census'] = 'census_stage:CensusStage'; sys.path.append(sys.argv[1])\n"
        "jobs_from({'merge': {'models': ['a/b', 'c/d']}}); assert 'raytrain.pipeline' not in sys.modules\n"
        "jobs_from({'census': {'model': 'a/b'}}); assert 'torch' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", script, project.folder], check=True)


def test_a_model_that_is_changed_after_its_export_answers_with_its_new_weights(project):
    stages = {"tuned": {}, "small": {"export": {"max_drop": 1}}, "changed": {"clone": {"zeroed": "classifier.weight"}}}
    result = run_jobs(jobs_from(project.staged(project.job(), **stages)), Callback(), in_this_process)
    texts = ["The court ruled.", "The bank paid the loan back."]
    first, second = raytrain.load(result.stages["small"].model).predict(texts)
    assert first != second
    first, second = raytrain.load(result.model).predict(texts)
    assert first == second
    assert "Made with raytrain from" in Path(result.model, "README.md").read_text()
