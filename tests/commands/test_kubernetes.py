"""The manifests: what their pods would run, and whether Kubernetes' own API server takes them."""

import pkgutil
import shlex

import pytest
import typer
import yaml

from raytrain import InputError
from raytrain.cli.app import app
from raytrain.commands.kubernetes import Pods, cluster_manifests, job_manifests, service_manifests
from raytrain.config.stages import jobs_from
from tests.rigs.kubernetes import running_kubernetes

PODS = Pods("example.invalid/raytrain:1", "12Gi", True, "keys", "trainer", "team-data:/shared")
JOB = """
name: 2027 Clauses_v2
task: classification
model: google/bert_uncased_L-2_H-128_A-2
storage: s3://bucket/runs
data: {root: /shared/data, train: train.csv, labels: [no, yes]}
cluster: {workers: [2, 8], replica: 2, cpus: 3}
"""


@pytest.fixture
def manifests(project):
    return {
        "cluster": cluster_manifests("no", "s3://bucket/runs", ["--cap=legal=8"], PODS, 8, cpus=3, gpus=1),
        "job": job_manifests(project.write("job.yaml", JOB), ["train.lr=1e-4"], PODS),
        "service": service_manifests("models", {"models": {"on": "s3://bucket/runs/x"}, "replicas": [2, 4]}, PODS),
    }


def pods_in(value):
    if isinstance(value, dict):
        yield from [value] if "containers" in value else pods_in(list(value.values()))
    elif isinstance(value, list):
        for each in value:
            yield from pods_in(each)


def test_the_scheduler_and_the_console_get_commands_that_parse_and_stay_off_spot_nodes(manifests):
    cluster, *others = yaml.safe_load_all(manifests["cluster"])
    commands = typer.main.get_command(app).commands
    for pod in pods_in(others):
        _python, _, _module, name, *arguments = pod["containers"][0]["command"]
        assert commands[name].make_context(name, arguments).params["storage"] == "s3://bucket/runs"
    on_spot = {pod["containers"][0]["name"]: "NotIn" not in str(pod["affinity"]) for pod in pods_in([cluster, others])}
    assert on_spot == {"head": False, "worker": True, "scheduler": False, "console": False}
    assert cluster["metadata"]["name"] == "no" and "http://no-head-svc:8265" in manifests["cluster"]


def test_a_ray_job_runs_the_same_job_on_pods_that_hold_a_replica(project, manifests):
    config, ray_job = yaml.safe_load_all(manifests["job"])
    *_, path, settled = shlex.split(ray_job["spec"]["entrypoint"])
    in_the_pod = jobs_from(project.write("pod/job.yaml", config["data"][path.rpartition("/")[2]]), [settled])
    assert in_the_pod == jobs_from(project.folder / "job.yaml", ["train.lr=1e-4", "cluster.gpus=1"])
    (workers,) = ray_job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert (workers["maxReplicas"], limits["cpu"], limits["nvidia.com/gpu"]) == (4, "6", "2")
    assert ray_job["metadata"]["name"] == "job-2027-clauses-v2"


def test_a_ray_service_has_a_config_that_ray_and_raytrain_take(manifests):
    from ray.serve.schema import ServeDeploySchema

    config = yaml.safe_load(yaml.safe_load(manifests["service"])["spec"]["serveConfigV2"])
    (application,) = ServeDeploySchema.model_validate(config).applications
    assert list(application.args["models"]) == ["on"] and pkgutil.resolve_name(application.import_path)(
        application.args
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("storage=runs", "no pod would see"),
        ("data.root=/home/data", "no pod would see"),
        ("model=./base", "no pod would see"),
        ("trackers.wandb.api_key=x", "holds a secret"),
    ],
)
def test_what_no_pod_would_see_or_anyone_could_read_is_refused(project, override, message):
    with pytest.raises(InputError, match=message):
        job_manifests(project.write("job.yaml", JOB), [override], PODS)


@pytest.mark.trial
def test_the_api_server_takes_them_and_their_pods(tmp_path, manifests):
    with running_kubernetes(tmp_path) as kubectl:
        assert not kubectl("create", "serviceaccount", "trainer").returncode
        for text in manifests.values():
            done = kubectl("create", "--validate=strict", "-f", "-", text=text)
            assert (done.returncode, done.stderr) == (0, "")
            for spec in pods_in(list(yaml.safe_load_all(text))):  # a resource definition checks only a pod's types
                pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}
                done = kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", text=pod)
                assert (done.returncode, done.stderr) == (0, "")
        misspelt = manifests["job"].replace("backoffLimit", "backofLimit")
        assert "backofLimit" in kubectl("apply", "--dry-run=server", "-f", "-", text=misspelt).stderr
