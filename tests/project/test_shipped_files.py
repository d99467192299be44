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
from raytrain.config.job import Job
from raytrain.config.stages import jobs_from
from raytrain.config.sweep import Sweep
from raytrain.config.validation import keys
from raytrain.sweep.recipes import Recipes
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
    return cloned or all(each.root.startswith("https://") for each in job.data.corpora.values())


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
    own = {key for key in keys(Job) if not key.startswith(("train.parts.", "train.phases.", "data.mix."))}
    sections = {key.rpartition(".")[0] for key in own}
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("job-file.md", "tasks.md", "pretraining.md"))
    listed = set(re.findall(r"^\| `([\w.]+)` \|", pages, re.MULTILINE))
    assert listed == (own - sections) | options | set(BUILT_IN) | {"stages"}


@pytest.mark.parametrize("file", sorted((ROOT / "tune_spaces").glob("*.yaml")), ids=lambda file: file.stem)
def test_a_study_parses_and_names_public_sources(file):
    recipes = Recipes(file)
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


def test_the_spot_notice_becomes_a_drain(cluster, tmp_path):
    """The real curl is not on the path, so nothing is asked of any address."""
    if not shutil.which("setsid"):
        pytest.skip("needs setsid")
    stand_ins = {
        "curl": 'case "$*" in *api/token) echo secret;; *"token: secret"*) echo >>"$HOME/asked"; '
        '{ read a && read b; } <"$HOME/asked";; *) exit 22;; esac',
        "ray": 'printf "%s\\n" "$@" >"$HOME/drained"',
        "sleep": ":",
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("sh", "nohup", "setsid"):
        (tmp_path / name).symlink_to(shutil.which(name))
    environment = {"PATH": str(tmp_path), "HOME": str(tmp_path), "RAY_HEAD_IP": "127.0.0.1"}
    subprocess.run(["/bin/bash", "-c", cluster["worker_start_ray_commands"][-1]], env=environment, check=True)
    drained = tmp_path / "drained"
    command, *arguments = wait_for(lambda: drained.exists() and drained.read_text(), 20).splitlines()
    assert (tmp_path / "asked").read_text() == "\n\n", "it drains at the notice, not before"

    from ray.scripts.scripts import cli

    options = cli.commands[command].make_context(command, arguments).params
    assert (options["address"], options["reason"]) == ("127.0.0.1:6379", "DRAIN_NODE_REASON_PREEMPTION")


def test_the_manual_has_every_public_name():
    page = (ROOT / "docs" / "runs.md").read_text()
    assert all(getattr(raytrain, name) and re.search(rf"`(raytrain\.)?{name}[`(]", page) for name in raytrain.__all__)
