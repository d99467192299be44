"""Models by their names on the hub, through huggingface_hub's own client."""

import json
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download
from safetensors.torch import load, save

import raytrain
from raytrain import InputError, Stopped, StorageError
from raytrain.pipeline import fingerprint as fingerprints
from raytrain.pipeline.plan import make_plan, materialize
from tests.rigs import sweeps
from tests.rigs.hub import running_hub
from tests.rigs.project import changed, folder_of, run, stopping_when, weights

NAME = "team/tiny"


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "hub") as hub:
        yield hub


@pytest.fixture
def files(models):
    return {file.name: file.read_bytes() for file in models["bert"].iterdir()}


@pytest.fixture
def job(project):
    return changed(project.job(rows=(16, 3), train__steps=4, train__exact=True), model=NAME)


def retrained(files):
    tensors = {name: value + 0.01 for name, value in load(files["model.safetensors"]).items()}
    return files | {"model.safetensors": save(tensors, {"format": "pt"})}


def test_a_run_resumes_with_the_commit_that_it_began_with(hub, files, job):
    first = hub.push(NAME, files)
    with pytest.raises(Stopped):
        run(job, launcher=stopping_when(lambda status: status.step >= 1))
    second = hub.push(NAME, retrained(files))
    shutil.rmtree(constants.HF_HUB_CACHE)  # as on another driver
    assert run(job).provenance["inputs"]["commits"] == {NAME: first}
    run(pinned := changed(job, name="pinned", model=f"{NAME}@{first}"))
    assert run(latest := changed(job, name="latest")).provenance["inputs"]["commits"] == {NAME: second}
    assert weights(job) == weights(pinned) != weights(latest)


def test_a_mirror_whose_index_names_a_commit_that_it_lacks_still_serves(hub, files, job):
    commit, hub.stale_index = hub.push(NAME, files), "e" * 40
    assert make_plan(job).commits == {NAME: commit}


def test_a_run_that_recorded_no_commit_is_told_how_to_go_on(hub, files, job):
    first = hub.push(NAME, files)
    run(job)
    inputs = json.loads((file := folder_of(job) / "inputs.json").read_text())
    file.write_text(json.dumps({key: value for key, value in inputs.items() if key != "commits"}))
    hub.push(NAME, retrained(files))
    with pytest.raises(InputError, match=f"has changed .name the commit that the run began with, as {NAME}@COMMIT"):
        run(job)
    assert run(changed(job, model=f"{NAME}@{first}")).steps == 4


def test_a_fingerprint_is_that_of_the_same_files_in_a_folder(hub, files, job, models):
    hub.push(NAME, files, branch="refs/pr/1")
    laid_in = (materialize(make_plan(changed(job, model=name))) for name in (f"{NAME}@refs/pr/1", str(models["bert"])))
    assert len({fingerprints.fingerprint(run_spec.job, inputs) for run_spec, inputs in laid_in}) == 1


def test_every_trial_of_a_resumed_sweep_starts_from_the_same_commit(hub, files, job, project):
    first = hub.push(NAME, files)
    sweep = sweeps.sweep_of(project, changed(job, train__eval_every=1), space={"train.lr": {"grid": [0.1, 0.2, 0.3]}})
    with pytest.raises(Stopped):
        sweeps.tune(sweep, on_report=sweeps.stopping_after(1))
    hub.push(NAME, retrained(files))
    sweeps.tune(sweep)
    stored = project.folder.glob("runs/sweep/trials/*/inputs.json")
    assert [json.loads(file.read_text())["commits"] for file in stored] == [{NAME: first}] * 3


def test_a_trained_model_loads_by_its_tag(hub, trained, project):
    folder = project.folder / trained("classification")
    hub.push(NAME, {file.name: file.read_bytes() for file in folder.iterdir()}, branch="v1")
    assert raytrain.load(f"{NAME}@v1").predict(["loan bank"]) == raytrain.load(folder).predict(["loan bank"])


def test_check_downloads_no_weights_and_refuses_pickled_ones(hub, files, job, project):
    hub.push(NAME, files)
    assert raytrain.check(job).parameters and "model.safetensors" not in hub.sent
    files["pytorch_model.bin"] = files.pop("model.safetensors")
    hub.push(NAME, files)
    for name, content in files.items():
        project.write(f"local/{name}", content)
    for model in (NAME, str(project.folder / "local")):
        with pytest.raises(InputError, match="loads no pickled weights"):
            raytrain.check(changed(job, model=model))
        assert raytrain.check(changed(job, model=model, weights="random")).parameters
    assert "pytorch_model.bin" not in hub.sent


@pytest.mark.parametrize("tokenizer_files", [True, False])
def test_a_config_with_no_model_type(hub, files, job, tokenizer_files):
    config = json.loads(files["config.json"])
    del config["model_type"]
    if not tokenizer_files:  # as old models are stored
        vocabulary = json.loads(files["tokenizer.json"])["model"]["vocab"]
        files = {"vocab.txt": "\n".join(vocabulary).encode(), "model.safetensors": files["model.safetensors"]}
    hub.push(NAME, files | {"config.json": json.dumps(config).encode()})
    with pytest.raises(InputError, match="has no model_type"):
        raytrain.check(job)


def test_each_refusal_has_its_own_reason(hub, files, job):
    with pytest.raises(InputError, match="has no such model"):
        raytrain.check(job)
    hub.push(NAME, files)
    with pytest.raises(InputError, match="no branch, tag or commit called v9"):
        raytrain.check(changed(job, model=f"{NAME}@v9"))
    hub.gated.add(NAME)
    with pytest.raises(InputError, match=r"is a gated model\. Accept its terms"):
        raytrain.check(job)
    # The hub's fixture restores this. `monkeypatch` is undone after it, and would leave later tests online.
    constants.HF_HUB_OFFLINE = True
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        raytrain.check(changed(job, model="team/other"))


def test_a_broken_download_is_explained_and_can_be_repeated(hub, files, job, monkeypatch):
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda seconds: None))
    hub.push(NAME, files)
    hub.cut.add("model.safetensors")
    with pytest.raises(StorageError, match=f"The download of {NAME} from the Hugging Face hub broke off"):
        run(job)
    hub.cut.clear()
    assert run(job).steps == 4
