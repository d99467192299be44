"""What the first release stored still opens. It was made on another processor, so numbers agree only closely."""

import json
import pkgutil
import shutil
from pathlib import Path

import pytest
from pydantic import create_model
from safetensors.torch import load_file

import raytrain
from raytrain.config.data import ReadOptions, Split
from raytrain.config.first_keys import stable_dump
from raytrain.config.loading import parse_job
from raytrain.config.stages import jobs_from
from raytrain.config.train import Phase, Train
from raytrain.data.records import Record
from raytrain.inference.saved_model import SavedModel
from raytrain.pipeline import defaults
from raytrain.pipeline import fingerprint as fingerprints
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.pipeline.plan import make_plan
from raytrain.tasks import BUILT_IN
from tests.rigs import sweeps
from tests.rigs.project import Recorder, changed, lines, run, stopping_when

STORED = Path(__file__).with_name("stored")
EXPECTED = json.loads((STORED / "expected.json").read_text())
SUPPORTED_MEMBERS = (
    "Options check columns parse labels_in encode collate head head_config loss logits row_losses infer decode judge "
    "score metrics lower_is_better"
)


@pytest.fixture
def stored(tmp_path):
    folder = Path(shutil.copytree(STORED, tmp_path / "stored"))
    for file in folder.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".yaml", ".md"):
            file.write_bytes(file.read_bytes().replace(b"/ROOT", bytes(folder)))
    return folder


@pytest.fixture
def other_defaults(monkeypatch):
    monkeypatch.setattr(defaults, "micro_batch_for", lambda *_: 3)


def closely(expected):
    if isinstance(expected, dict):
        return {key: closely(value) for key, value in expected.items()}
    if isinstance(expected, list):
        return list(map(closely, expected))
    return pytest.approx(expected, abs=1e-4) if isinstance(expected, float) else expected


def stored_job(run):
    return parse_job((run / "job.yaml").read_text(), ""), json.loads((run / "inputs.json").read_text())


@pytest.mark.parametrize("name", ["exact", "adapted"])
def test_a_half_finished_run_resumes(stored, other_defaults, name):
    job, callback = jobs_from(stored / f"{name}.yaml"), Recorder()
    assert raytrain.status(stored / "runs" / name).checkpoint_step == 6
    result = run(job, callback)
    assert [each["step"] for each in callback.events if each["event"] == "resumed"] == [6]
    assert (result.steps, result.steps_redone) == (12, 0)
    assert [line["loss"] for line in lines(job)] == closely(EXPECTED["losses"][name])


def test_what_the_release_began_keeps_its_rules_and_a_new_run_gets_the_present_ones(stored):
    def rules_of(file, *overrides):
        return make_plan(jobs_from(stored / file, overrides)).job.data.rules

    assert (rules_of("exact.yaml"), rules_of("exact.yaml", "name=new")) == (1, 2)
    assert SavedModel.find(str(stored / "runs" / "staged" / "small")).task.data_rules == 1
    assert SavedModel.find(run(jobs_from(stored / "exact.yaml", ["name=new"])).model).task.data_rules == 2
    with pytest.raises(raytrain.InputError, match=r"data\.rules was unset and is now 2"):
        run(jobs_from(stored / "exact.yaml", ["data.rules=2"]))


def test_a_finished_job_with_stages_is_not_run_again_and_its_models_answer(stored, other_defaults):
    callback = Recorder()
    result = run_jobs(jobs_from(stored / "staged.yaml"), callback, in_this_process)
    assert list(result.stages) == ["texts", "teacher", "student", "small"] and not callback.statuses
    for stage, expected in EXPECTED["predictions"].items():
        assert raytrain.load(result.stages[stage].model).predict(EXPECTED["texts"]) == closely(expected)
    assert raytrain.status(stored / "runs" / "staged").state == "finished"
    raytrain.write_report(stored / "runs" / "staged", stored / "report.html")
    assert "student" in (stored / "report.html").read_text()


def test_a_half_finished_sweep_resumes_and_keeps_its_shared_stage(stored, other_defaults):
    started = []
    result = sweeps.tune(stored / "sweep.yaml", started=started)
    assert started == ["002-s0", "003-s0"] and {trial["status"] for trial in result.trials} == {"finished"}
    events = (stored / "runs/sweep/trials/002-s0/events.jsonl").read_text().splitlines()
    assert [each["step"] for each in map(json.loads, events) if each["event"] == "resumed"][-1] == 4
    assert stored_job(stored / "runs/sweep/trials/003-s0")[0].data.rules == 1


def test_an_index_answers(stored):
    assert raytrain.load(stored / "index").predict(["the first"]) == closely(EXPECTED["answers"])


def test_a_statistics_file_stands_in_for_its_data(stored):
    models = [str(stored / "runs" / "staged" / stage) for stage in ("teacher", "student")]

    def merged(name, **keys):
        merge = {"models": models, "method": "regmean", "examples": 8} | keys
        result = raytrain.run({"name": name, "storage": str(stored / "runs"), "merge": merge})
        return {key: each.tolist() for key, each in load_file(f"{result.model}/model.safetensors").items()}

    assert merged("file", statistics=[str(stored / "teacher.statistics"), None]) == closely(merged("data"))


def test_fingerprints_stay():
    found = {run: fingerprints.fingerprint(*stored_job(STORED / run)) for run in EXPECTED["fingerprints"]}
    assert found == EXPECTED["fingerprints"]


def test_a_new_key_counts_only_when_it_is_set():
    job, inputs = stored_job(STORED / "runs" / "exact")
    newer = create_model("Newer", __base__=Train, patience_in_hours=(float | None, None))
    newer_job = create_model("NewerJob", __base__=type(job), train=(newer, ...))

    def fingerprint(**keys):
        tree = job.model_dump()
        return fingerprints.fingerprint(newer_job.model_validate(tree | {"train": tree["train"] | keys}), inputs)

    assert fingerprint() == EXPECTED["fingerprints"]["runs/exact"] != fingerprint(patience_in_hours=2)


def test_skipping_spikes_makes_another_run_and_an_audit_does_not(stored):
    with pytest.raises(raytrain.InputError, match=r"train\.skip_spikes was unset and is now 4"):
        run(jobs_from(stored / "exact.yaml", {"train.skip_spikes": 4}))
    assert run(jobs_from(stored / "exact.yaml", {"cluster.audit": 0.5})).steps == 12


@pytest.mark.parametrize("section", [Phase(share=1), ReadOptions(), Split()], ids=lambda each: type(each).__name__)
def test_a_new_key_is_left_out_at_any_depth(section):
    newer = create_model("Newer", __base__=type(section), novelty=(int, 7))
    outer = create_model("Outer", __base__=raytrain.Section, parts=(tuple[newer, ...], ...))
    parts = [section.model_dump(), section.model_dump() | {"novelty": 8}]
    assert stable_dump(outer(parts=parts))["parts"] == [stable_dump(section), stable_dump(section) | {"novelty": 8}]


def test_a_run_keeps_the_defaults_that_it_began_with_and_no_value_that_was_set(project, monkeypatch):
    job = project.job(rows=[24], train={"batch_size": 8})
    longer = changed(job, name="longer", train__epochs=4)
    for each in (job, longer):
        with pytest.raises(raytrain.Stopped):
            run(each, launcher=stopping_when(lambda status: status.step >= 2))
    with pytest.raises(raytrain.InputError, match=r"train\.epochs was 4\.0 and is now 3"):
        run(changed(job, name="longer"))
    monkeypatch.setattr(defaults, "EPOCHS", 1)
    assert (run(job).steps, run(changed(job, name="new")).steps) == (9, 3)


def test_public_names_stay():
    entry_points = ["raytrain.serving.deployment:build", "raytrain.cli.allocation", "raytrain.cli.app:main"]
    for name in [*EXPECTED["names"], *entry_points]:
        assert pkgutil.resolve_name(name)
    assert EXPECTED["tasks"].items() <= BUILT_IN.items()
    members = {*dir(raytrain.Task), *raytrain.Task.__annotations__}
    assert set(SUPPORTED_MEMBERS.split()) <= members
    assert vars(raytrain.Batch({}, {}, 2)).keys() >= {"inputs", "answers", "targets"}
    assert Record("a", "b", "c", "d", "e") == Record(text="a", pair="b", answer="c", extra="d", mended="e")


@pytest.mark.parametrize("name", ["exact", "adapted"])
def test_its_checkpoints_are_models(stored, name):
    job = jobs_from(stored / f"{name}.yaml")
    (checkpoint,) = (stored / "runs" / name / "checkpoints").glob("step-000000006-*")
    saved = SavedModel.find(str(checkpoint))
    assert saved.task.data_rules == 1 and len(raytrain.load(checkpoint).predict(EXPECTED["texts"])) == len(
        EXPECTED["texts"]
    )
    if not job.lora:
        ours = load_file(saved.folder / "model.safetensors")
        assert all(ours[key].equal(value) for key, value in load_file(checkpoint / "weights.safetensors").items())
