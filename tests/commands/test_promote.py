"""Named versions: their history, the way back, and the places that take them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import raytrain
from raytrain import InputError, Stopped
from raytrain.models.versions import append_version
from raytrain.storage import locate
from tests.rigs.endpoints import ask, running
from tests.rigs.project import changed, folder_of, run, stopping_when, weights
from tests.rigs.servers import wait_for


@pytest.fixture
def name(project):
    return project.folder / "runs" / "models" / "clauses" / "production"


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_a_service_follows_a_name_there_and_back(project, trained, request, name, where):
    name = name if where == "disk" else f"{request.getfixturevalue('bucket')}/models/clauses/production"
    job = project.job(train__steps=2)
    raytrain.promote(run(job).folder, name)
    shutil.rmtree(folder_of(job))
    with running(project.folder / "shelf", {"it": name}, watch=0.05) as url:
        first = ask(url, "it", "alice in oslo").json()
        raytrain.promote(trained("ner"), name)
        wait_for(lambda: "entity_group" in ask(url, "it", "alice in oslo").text)
        raytrain.rollback(name)
        wait_for(lambda: ask(url, "it", "alice in oslo").json() == first)
    assert raytrain.load(f"{name}@2").task == "ner" and raytrain.load(name).task == "classification"


def test_the_commands_and_the_history(project, trained, name, command, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_OWNER", "legal")
    for task in ("classification", "ner", "ner", "regression"):
        assert command("promote", trained(task), name)[0] == 0
    steps_back = [command("rollback", name, "--note", "worse\x1b[2J") for _ in range(3)]
    assert "version 4, which restores version 2" in steps_back[0][1] and "restores version 1" in steps_back[1][1]
    assert steps_back[2][0] == 2 and "no model before its present one" in steps_back[2][2]
    command("rollback", name, "--to", 3)
    history = json.loads(command("versions", name, "--json")[1])
    tasks = ["classification", "ner", "regression", "ner", "classification", "regression"]
    assert [(each["task"], each["owner"]) for each in history] == [(task, "legal") for task in tasks]
    assert history[0]["metrics"]["dev"]["accuracy"] > 0.9 and len(list((name / "copies").iterdir())) == 3
    shown = command("versions", name)[1]
    assert "6 (present)" in shown and "\x1b" not in shown
    assert raytrain.promote(f"{name}@1", name.with_name("staging")).metrics == history[0]["metrics"]
    assert raytrain.list_runs(project.folder / "runs") == []


def test_a_run_keeps_the_version_that_it_began_with(project, trained, name, monkeypatch):
    raytrain.promote(trained("classification"), name)
    monkeypatch.chdir(project.folder)
    job = changed(project.job(), model="runs/models/clauses/production")
    with pytest.raises(Stopped):
        run(job, launcher=stopping_when(lambda status: status.step >= 3))
    raytrain.promote(trained("multi_label"), name)
    run(job)
    run(twin := changed(job, name="twin", model="runs/models/clauses/production@1"))
    assert weights(job) == weights(twin)


def test_a_teacher_and_an_export_take_a_name(project, trained, name):
    raytrain.promote(trained("classification"), name)
    student = run(project.job(train__steps=2, distill={"teacher": str(name)}))
    assert student.provenance["parents"]["teacher"]["source"] == str(name)
    export = run(project.job(name="small", export={"model": str(name), "max_drop": 1, "int8": False}))
    assert export.metrics["dev"]["accuracy"] > 0.9


def test_changes_at_once_each_get_a_number_and_a_killed_one_changes_nothing(trained, name):
    version = raytrain.promote(trained("ner"), name)
    (name / "versions" / "000002.json").touch()
    assert raytrain.load(name).task == "ner"
    with ThreadPoolExecutor(8) as pool:
        numbers = [each.number for each in pool.map(lambda _: append_version(locate(name), version), range(8))]
    assert sorted(numbers) == list(range(3, 11))
    (name / "versions" / "000010.json").write_text("{")
    with pytest.raises(InputError, match=r"000010\.json is damaged"):
        raytrain.load(name)


def test_what_is_refused_leaves_the_name_as_it_was(project, trained, name):
    raytrain.promote(trained("ner"), name)
    broken = shutil.copytree(trained("classification"), project.folder / "broken")
    (broken / "model.safetensors").write_bytes(b"nothing")
    for model, address, message in [
        (broken, name, "Cannot load the weights"),
        (trained("ner"), broken, "holds other files"),
        (trained("ner"), f"{name}@1", "is one version of a name"),
        (trained("ner"), f"{trained('ner')}/../best", "is inside the run"),
        (trained("ner"), name / "staging", "is inside the name"),
        (f"{name}@7", name, "has no version 7"),
    ]:
        with pytest.raises(InputError, match=message):
            raytrain.promote(model, address)
    assert len(raytrain.versions(name)) == 1


def test_a_copy_that_was_deleted_is_made_again(trained, name):
    first = raytrain.promote(trained("ner"), name)
    raytrain.promote(trained("classification"), name)
    shutil.rmtree(name / first.copy)
    with pytest.raises(InputError, match="is no longer in"):
        raytrain.rollback(name)
    raytrain.promote(trained("ner"), name)
    assert raytrain.load(name).task == "ner"
