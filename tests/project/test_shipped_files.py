"""The files that users copy: jobs, the cluster config, and the pages that describe them."""

import json
import pkgutil
import re
import shutil
import subprocess
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

import raytrain
from raytrain.cluster import spot_notice
from raytrain.cluster.capacity import capacity_of
from raytrain.cluster.compat.core import HEAD, LiveNode
from raytrain.cluster.connection import fitted_to_cluster
from raytrain.config.job import Cluster, Job
from raytrain.config.stages import jobs_from
from raytrain.config.sweep import Sweep
from raytrain.config.validation import keys
from raytrain.sweep.trial_jobs import TrialJobs
from raytrain.tasks import BUILT_IN, task_class
from tests.rigs.servers import wait_for

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def cluster():
    return YAML(typ="safe").load(ROOT / "cluster.yaml")


@pytest.mark.parametrize("file", sorted((ROOT / "jobs").glob("*.yaml")), ids=lambda file: file.stem)
def test_a_job_parses_and_names_a_public_source(file):
    jobs = jobs_from(file)
    for job in jobs if isinstance(jobs, list) else [jobs]:
        if job.task:
            task_class(job.task).Options.model_validate(job.options)
        assert job.merge or file.stem.startswith("demo") or is_public(job, file)


def is_public(job, file):
    cloned = "git clone https://" in file.read_text()
    corpora = [each for each in job.data.corpora.values() if not each.train[0].startswith("@")]
    return cloned or all(each.root.startswith("https://") for each in corpora)


@pytest.mark.parametrize("file", sorted((ROOT / "serve").glob("*.yaml")), ids=lambda file: file.stem)
def test_a_serve_config_fits_rays_schema_and_ours(file):
    from ray.serve.schema import ServeDeploySchema

    config = YAML(typ="safe").load(file)
    (application,) = ServeDeploySchema.model_validate(config).applications
    assert pkgutil.resolve_name(application.import_path)(application.args) and config["http_options"]["host"]


def test_the_demo_needs_no_dataset_download(project):
    overrides = {"model": project.models["bert"], "storage": project.folder}
    found = raytrain.check(ROOT / "jobs" / "demo.yaml", overrides)
    assert sum(found.examples.values()) == 150 and len(found.labels) == 6 and not any(found.overlap.values())


def test_the_reference_has_every_key_and_no_other():
    options = {key for name in BUILT_IN for key in keys(task_class(name).Options, "options.")}
    options = {key for key in options if not key.startswith("options.shots.")}
    own = {
        key for key in keys(Job) if not key.startswith(("train.parts.", "train.phases.", "data.mix.", "label.shots."))
    }
    sections = {key.rpartition(".")[0] for key in own}
    names = ("job-file.md", "tasks.md", "long-texts.md", "entities.md", "generation.md", "pretraining.md")
    names += ("questions.md", "search.md", "linking.md", "graphs.md", "topics.md", "recurrent.md", "chat.md")
    pages = "".join((ROOT / "docs" / name).read_text() for name in names)
    listed = set(re.findall(r"^\| `([\w.]+)` \|", pages, re.MULTILINE))
    assert listed == (own - sections) | options | set(BUILT_IN) | {"stages"}


@pytest.mark.parametrize("file", sorted((ROOT / "tune_spaces").glob("*.yaml")), ids=lambda file: file.stem)
def test_a_study_parses_and_names_public_sources(file):
    recipes = TrialJobs(file)
    jobs = [job for probe in recipes.probes() for job in recipes.jobs(*probe, 0)]
    assert all(is_public(job, ROOT / "jobs" / f"{job.name}.yaml") for job in jobs)


def test_the_page_on_sweeps_has_every_key_and_no_other():
    table = (ROOT / "docs" / "sweeps.md").read_text().split("## ")[1]
    known = {key for key in keys(Sweep) if key != "scheduler" and not key.startswith(("space.", "variants."))}
    assert set(re.findall(r"^\| `([\w.]+)` \|", table, re.MULTILINE)) == known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        other = page.parent / target if target else page
        assert other.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", other.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    assert text.startswith("# ")


def test_the_cluster_config_fits_rays_schema(cluster):
    jsonschema.validate(cluster, json.loads((files("ray") / "autoscaler" / "ray-schema.json").read_text()))
    types = cluster["available_node_types"]
    head = types.pop(cluster["head_node_type"])
    assert "InstanceMarketOptions" not in head["node_config"] and head["resources"]["CPU"] == 0
    for worker in types.values():
        assert worker["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}
        assert worker["min_workers"] == 0 and worker["resources"]["GPU"]
    pinned = re.search(r"^ray==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert all(f":{pinned}-" in cluster["docker"][image] for image in ("head_image", "worker_image"))


def test_the_cluster_config_names_an_image_and_gives_a_stopped_job_time_to_save(cluster):
    assert len({kind["node_config"]["ImageId"] for kind in cluster["available_node_types"].values()}) == 1
    assert "--env RAY_JOB_STOP_WAIT_TIME_S=120" in cluster["docker"]["run_options"]


def test_with_only_its_head_up_the_cluster_config_gives_a_run_gpus(cluster):
    capacity = capacity_of(cluster, [LiveNode({HEAD: 1}, cluster["head_node_type"])])
    assert fitted_to_cluster(Cluster(workers=8), False, capacity).gpus == 1


def test_each_worker_node_waits_for_its_spot_notice_in_the_background(cluster, tmp_path):
    """The only `python` on the path writes its arguments down, so nothing is asked of any address."""
    if not shutil.which("setsid"):
        pytest.skip("needs setsid")
    (tmp_path / "python").write_text('#!/bin/sh\nprintf "%s\\n" "$@" >"$HOME/arguments"\n')
    (tmp_path / "python").chmod(0o755)
    for name in ("nohup", "setsid"):
        (tmp_path / name).symlink_to(shutil.which(name))
    environment = {"PATH": str(tmp_path), "HOME": str(tmp_path), "RAY_HEAD_IP": "127.0.0.1"}
    script = cluster["worker_start_ray_commands"][-1]
    subprocess.run(["/bin/bash", "--norc", "-c", script], env=environment, stdin=subprocess.DEVNULL, check=True)
    written = tmp_path / "arguments"
    flag, module, *arguments = wait_for(lambda: written.exists() and written.read_text(), 20).splitlines()
    assert (flag, module) == ("-m", spot_notice.__name__)
    assert spot_notice.parse(arguments).address == "127.0.0.1:6379"


def test_the_head_starts_one_scheduler_and_one_console_and_again_if_they_die(cluster, tmp_path):
    """The only `python` on the path writes its arguments down, fails once, and then waits for a file."""
    if not (shutil.which("setsid") and shutil.which("flock")):
        pytest.skip("needs setsid and flock")
    calls = 'echo "$RAY_ADDRESS $*" >>"$HOME/calls"\n[ -e "$HOME/$3" ] || { : >"$HOME/$3"; exit 1; }\n'
    waits = 'while [ -e "$HOME/alive" ]; do sleep 0; done\n'
    for name, text in {"python": calls + waits, "sleep": f"{shutil.which('sleep')} 0.05\n", "alive": ""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}")
        (tmp_path / name).chmod(0o755)
    for name in ("nohup", "setsid", "flock", "sh"):
        (tmp_path / name).symlink_to(shutil.which(name))
    command = ["/bin/bash", "--norc", "-c", cluster["head_start_ray_commands"][-1]]
    try:
        for _ in range(2):
            subprocess.run(command, env={"PATH": str(tmp_path), "HOME": str(tmp_path)}, check=True)
        wait_for(lambda: (tmp_path / "calls").exists() and (tmp_path / "calls").read_text().count("\n") >= 4, 20)
    finally:
        (tmp_path / "alive").unlink()
    expected = [
        f"http://127.0.0.1:8265 -m raytrain {name}" for name in ("console", "console", "scheduler", "scheduler")
    ]
    assert sorted((tmp_path / "calls").read_text().splitlines()) == expected
    assert any("RAYTRAIN_STORAGE=s3://" in option for option in cluster["docker"]["run_options"])


def test_the_manual_has_every_public_name():
    page = "".join((ROOT / "docs" / name).read_text() for name in ("runs.md", "new-task.md"))
    assert all(getattr(raytrain, name) and re.search(rf"`(raytrain\.)?{name}[`(]", page) for name in raytrain.__all__)


@pytest.mark.parametrize("name", ["architecture.md", "developing.md"])
def test_the_pages_for_developers_name_files_that_exist(name):
    paths = re.findall(r"`(\w+/[\w/.]+)`", (ROOT / "docs" / name).read_text())
    assert (
        paths and [path for path in paths if not ((ROOT / "raytrain" / path).exists() or (ROOT / path).exists())] == []
    )
