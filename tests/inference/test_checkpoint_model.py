"""Any checkpoint is a model."""

import shutil
from pathlib import Path

import pytest

import raytrain
from raytrain import InputError, Stopped
from raytrain.models.hf import find_folder
from raytrain.storage import locate
from tests.rigs.endpoints import ask, running
from tests.rigs.project import changed, events, folder_of, run, stopping_when, weights


def checkpoint_of(job, step):
    folder = locate(job.storage) / job.path / "checkpoints"
    return str(folder / next(name for name in folder.folders() if name.startswith(f"step-{step:09d}")))


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        *((task, {}) for task in ("domain_ner", "relations", "retrieval", "seq2seq", "electra", "prompted")),
        ("classification", {"lora": {"rank": 2}}),
        ("mlm", {"weights": "random"}),
    ],
)
def test_the_last_checkpoint_gives_the_files_of_the_finished_model(project, task, keys):
    job = project.job(task, (16,), train__steps=2, **keys)
    model = Path(run(job).model)
    folder = find_folder(checkpoint_of(job, 2), weights=True)
    assert {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()} == {
        file.name: file.read_bytes() for file in model.iterdir() if file.is_file()
    }


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_an_earlier_one_is_scored_served_and_trained_on_even_once_it_is_pruned(project, request, where):
    storage = project.folder / "runs" if where == "disk" else request.getfixturevalue("bucket")
    job = project.job(storage=storage, train__eval_every=4, checkpoint={"every": 4, "keep": 1})
    with pytest.raises(Stopped):
        run(job, launcher=stopping_when(lambda status: status.step >= 4))
    checkpoint = checkpoint_of(job, step := raytrain.status(f"{job.storage}/run").checkpoint_step)
    child = changed(job, name="child", model=checkpoint)
    with pytest.raises(Stopped):
        run(child, launcher=stopping_when(lambda status: status.step >= 2))
    run(job)
    assert not locate(checkpoint).files() and step < 12
    run(child)
    run(twin := changed(child, name="twin"))
    assert weights(child) == weights(twin)
    with running(project.folder / "shelf", {"it": checkpoint}) as url:
        assert (
            ask(url, "it", "a loan").json()[0][0]["label"] == raytrain.load(checkpoint).predict(["a loan"])[0]["label"]
        )


def test_it_has_the_weights_of_its_step_wherever_its_run_is(project, tmp_path, monkeypatch):
    job = project.job(train__eval_every=4, checkpoint={"every": 4, "keep": 3})
    run(job)
    expected = {each["step"]: each["metrics"] for each in events(job, "evaluated")}
    name = Path(checkpoint_of(job, 4)).name
    shutil.move(folder_of(job), tmp_path / "moved")
    shutil.rmtree(job.storage)
    monkeypatch.chdir(tmp_path)
    model = raytrain.load(f"moved/checkpoints/{name}")
    assert model.evaluate(project.folder / "dev.jsonl").metrics == pytest.approx(expected[4], abs=1e-5)

    with pytest.raises(InputError, match=f"There is no checkpoint .* The run has .*{name}"):
        raytrain.load("moved/checkpoints/step-4")
    (file,) = tmp_path.glob("moved/checkpoints/step-000000008-*/weights.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(InputError, match="does not match its checksum"):
        raytrain.load(file.parent)
