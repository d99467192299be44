"""KubeRay manifests for a team's cluster, for one job, and for a service."""

import copy
import importlib.metadata
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from raytrain.config.loading import dump_tree, read_tree, read_yaml
from raytrain.config.paths import Machine, with_inputs
from raytrain.config.service import TOKEN_VARIABLE, service_from
from raytrain.config.stages import as_list, jobs_in
from raytrain.config.sweep import is_sweep
from raytrain.config.trackers import refuse_secrets
from raytrain.errors import InputError
from raytrain.process import TIME_TO_SAVE
from raytrain.storage import store_of

Manifest = dict[str, Any]

_NAME = re.compile(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?")  # KubeRay adds suffixes, and a label has 63 characters
_REFERENCE = re.compile(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?")
_SPOT_LABELS = {
    "cloud.google.com/gke-spot": "true",
    "eks.amazonaws.com/capacityType": "SPOT",
    "karpenter.sh/capacity-type": "spot",
    "kubernetes.azure.com/scalesetpriority": "spot",
}
_CONSOLE_PORT = 8700
_JOB_FOLDER = "/etc/raytrain"


class _Dumper(yaml.SafeDumper):
    """A writer of YAML 1.1, which Kubernetes reads, and in which a name such as `no` must be quoted."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> Any:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


@dataclass(frozen=True)
class Pods:
    """What the pods of one deployment have in common."""

    image: str
    memory: str
    """The memory of each worker pod."""
    spot: bool
    secret: str | None = None
    service_account: str | None = None
    volume: str | None = None
    """A persistent volume claim and where it is mounted, as `CLAIM:PATH`."""
    head_memory: str = "14Gi"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w][\w./:@-]*", self.image):
            raise InputError(f"--image is {self.image!r}, which is not the name of an image.")
        for memory in (self.memory, self.head_memory):
            if not re.fullmatch(r"\d+(\.\d+)?[MGT]i?", memory):
                raise InputError(f"{memory!r} is no amount of memory. Write it as Kubernetes does, such as 12Gi.")
        claim, _, path = (self.volume or "claim:/").partition(":")
        if not path.startswith("/"):
            raise InputError("--volume is a claim and an absolute path, as in team-data:/shared.")
        for name in filter(None, (claim, self.secret, self.service_account)):
            if not _REFERENCE.fullmatch(name):
                raise InputError(f"{name!r} is not a name that Kubernetes takes: use a-z, 0-9, dots and hyphens.")

    def require_visible(self, what: str, address: str) -> str:
        """Return an address, unless no pod would see it."""
        is_on_the_volume = self.volume and PurePosixPath(address).is_relative_to(self.volume.partition(":")[2])
        if not (store_of(address) or is_on_the_volume):
            raise InputError(
                f"{what} is {address}, which no pod would see. Use an s3://, gs:// or az:// address, or an absolute "
                "path on a --volume."
            )
        return address


def cluster_manifests(
    name: str, storage: str, options: Sequence[str], pods: Pods, most: int, cpus: int, gpus: int
) -> str:
    """Return a cluster of up to `most` worker pods. Its schedulers run beside it, so that they outlive its head."""
    _check_name(name)
    pods.require_visible("The storage", storage)
    tokens = f"{name}-tokens"
    spec = _cluster_spec(pods, (0, most), cpus, gpus)
    spec["authOptions"]["secretName"] = tokens
    scheduler = _pod(pods, "scheduler", cpus=1, memory="1Gi")
    scheduler["containers"][0]["command"] = _command("scheduler", storage, *options)
    scheduler["containers"][0]["env"] += [
        {"name": "RAY_ADDRESS", "value": f"http://{name}-head-svc:8265"},
        {"name": "RAY_AUTH_MODE", "value": "token"},
        _from_secret("RAY_AUTH_TOKEN", tokens, "auth_token"),
    ]
    console = _pod(pods, "console", cpus=1, memory="4Gi")  # it checks the jobs that are submitted through it
    address = ["--host=0.0.0.0", f"--port={_CONSOLE_PORT}", "--dashboard=http://127.0.0.1:8265"]
    console["containers"][0]["command"] = _command("console", storage, *address)
    console["containers"][0]["env"].append(_from_secret("RAYTRAIN_CONSOLE_TOKEN", tokens, "console_token"))
    console["containers"][0]["readinessProbe"] = {"httpGet": {"path": "/login", "port": _CONSOLE_PORT}}
    ports = {"selector": {"app": f"{name}-console"}, "ports": [{"name": "http", "port": _CONSOLE_PORT}]}
    return _documents(
        _how_to_make(tokens, "auth_token", "console_token"),
        _manifest("ray.io/v1", "RayCluster", name, spec=spec),
        _deployment(f"{name}-scheduler", scheduler, replicas=2),
        _deployment(f"{name}-console", console, replicas=1),
        _manifest("v1", "Service", f"{name}-console", spec=ports),
    )


def job_manifests(file: Path, overrides: Sequence[str], pods: Pods) -> str:
    """Return a RayJob with room for the job's largest stage, and the ConfigMap that holds the job."""
    if is_sweep(read_yaml(file.expanduser(), "job")):
        raise InputError(f"{file} is a sweep. Make a cluster with `raytrain kubernetes cluster`, and submit it there.")
    tree = read_tree(file, overrides)
    refuse_secrets(tree.tree)
    in_the_pod = jobs_in(copy.deepcopy(tree.tree), tree.origin, Path(_JOB_FOLDER), {}, Machine("/home/ray", {}))
    for job in [*as_list(jobs_in(*copy.deepcopy(tree))), *as_list(in_the_pod)]:
        pods.require_visible("storage", job.storage)
        with_inputs(job, lambda kind, path: pods.require_visible(f"The {kind}", path))
    jobs = as_list(in_the_pod)
    clusters = [job.cluster for job in jobs if job.trains] or [jobs[0].cluster]
    each_gpus = [1 if cluster.gpus == "auto" else cluster.gpus for cluster in clusters]
    gpus = max(math.ceil(cluster.replica * each) for cluster, each in zip(clusters, each_gpus, strict=True))
    cpus = max(math.ceil(cluster.replica * cluster.cpus) for cluster in clusters)
    most = max(cluster.most_workers // cluster.replica for cluster in clusters)
    name = re.sub(r"[^a-z0-9]+", "-", jobs[0].name.lower()).strip("-")
    name = (name if name[:1].isalpha() else f"job-{name}")[:40].rstrip("-")

    spec = _cluster_spec(pods, (0, most), cpus, gpus)
    head = spec["headGroupSpec"]["template"]["spec"]
    head["volumes"].append({"name": "job", "configMap": {"name": name}})
    head["containers"][0]["volumeMounts"].append({"name": "job", "mountPath": _JOB_FOLDER})
    # KubeRay's autoscaler does not say what it can start, so `auto` could not tell.
    settled = ["cluster.gpus=1"] if any(cluster.gpus == "auto" for cluster in clusters) else []
    ray_job = {
        "entrypoint": shlex.join(["python", "-m", "raytrain", "run", f"{_JOB_FOLDER}/job.yaml", *settled]),
        "backoffLimit": 5,  # each retry makes a new cluster, on which the run resumes
        "shutdownAfterJobFinishes": True,
        "rayClusterSpec": spec,
    }
    return _documents(
        "",
        _manifest("v1", "ConfigMap", name, data={"job.yaml": dump_tree(tree.tree)}),
        _manifest("ray.io/v1", "RayJob", name, spec=ray_job),
    )


def service_manifests(name: str, keys: Mapping[str, Any], pods: Pods) -> str:
    """Return a RayService with one pod for each replica. `keys` are those of a `Service`."""
    _check_name(name)
    service = service_from(keys)
    keys = {**keys, "models": service.models}
    for model, source in service.models.items():
        if source.startswith("/"):
            pods.require_visible(f"The model {model}", source)
    spec = _cluster_spec(pods, service.replicas, math.ceil(service.cpus), math.ceil(service.gpus or 0))
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        container = group["template"]["spec"]["containers"][0]
        container["env"].append(_from_secret(TOKEN_VARIABLE, f"{name}-tokens", "serve_token"))
    config = {
        "http_options": {"host": "0.0.0.0", "port": 8000},
        "logging_config": {"enable_access_log": False},
        "applications": [{"name": "raytrain", "import_path": "raytrain.serving.deployment:build", "args": keys}],
    }
    ray_service = {"serveConfigV2": _documents("", config), "rayClusterConfig": spec}
    return _documents(
        _how_to_make(f"{name}-tokens", "serve_token"), _manifest("ray.io/v1", "RayService", name, spec=ray_service)
    )


def _cluster_spec(pods: Pods, count: tuple[int, int], cpus: int, gpus: int) -> Manifest:
    """The head offers Ray no CPUs, so that no worker is placed beside the drivers."""
    least, most = count
    workers = {
        "groupName": "workers",
        "replicas": least,
        "minReplicas": least,
        "maxReplicas": most,
        "rayStartParams": {},
        "template": {"spec": _pod(pods, "worker", cpus, pods.memory, gpus, pods.spot)},
    }
    return {
        "rayVersion": importlib.metadata.version("ray"),
        "authOptions": {"mode": "token"},
        "enableInTreeAutoscaling": True,
        "autoscalerOptions": {"version": "v2", "idleTimeoutSeconds": 300},
        "headGroupSpec": {
            "rayStartParams": {"num-cpus": "0"},
            "template": {"spec": _pod(pods, "head", 3, pods.head_memory)},
        },
        "workerGroupSpecs": [workers],
    }


def _pod(pods: Pods, name: str, cpus: int, memory: str, gpus: int = 0, spot: bool = False) -> Manifest:
    amounts: dict[str, object] = {"cpu": str(cpus), "memory": memory}
    if gpus:
        amounts["nvidia.com/gpu"] = str(gpus)
    variables = TIME_TO_SAVE | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "nowhere"}
    container: Manifest = {
        "name": name,
        "image": pods.image,
        "resources": {"requests": dict(amounts), "limits": amounts},
        "env": [{"name": key, "value": value} for key, value in variables.items()],
        "volumeMounts": [],
    }
    pod: Manifest = {"containers": [container], "volumes": [], "affinity": _affinity(spot)}
    taints = ["nvidia.com/gpu"] if gpus else []
    if spot:
        taints += _SPOT_LABELS
    if taints:
        pod["tolerations"] = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
    if pods.secret:
        container["envFrom"] = [{"secretRef": {"name": pods.secret}}]
    if pods.service_account:
        pod["serviceAccountName"] = pods.service_account
    if pods.volume:
        claim, _, path = pods.volume.partition(":")
        pod["volumes"].append({"name": "shared", "persistentVolumeClaim": {"claimName": claim}})
        container["volumeMounts"].append({"name": "shared", "mountPath": path})
    return pod


def _affinity(spot: bool) -> Manifest:
    """Keep a pod on, or off, the spot nodes of whichever cloud this is. Any one term will do, with all its parts."""
    operator = "In" if spot else "NotIn"
    tests = [{"key": key, "operator": operator, "values": [value]} for key, value in _SPOT_LABELS.items()]
    terms = [{"matchExpressions": [test]} for test in tests] if spot else [{"matchExpressions": tests}]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


def _deployment(name: str, pod: Manifest, replicas: int) -> Manifest:
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    return _manifest("apps/v1", "Deployment", name, spec=spec)


def _manifest(version: str, kind: str, name: str, **parts: Any) -> Manifest:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}} | parts


def _command(*arguments: str) -> list[str]:
    """Kubernetes would expand `$(NAME)` in an argument, unless its dollar sign is doubled."""
    return ["python", "-m", "raytrain", *(argument.replace("$", "$$") for argument in arguments)]


def _from_secret(variable: str, secret: str, key: str) -> Manifest:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def _how_to_make(secret: str, *keys: str) -> str:
    literals = " ".join(f"--from-literal={key}=$(openssl rand -hex 24)" for key in keys)
    return f"# First, once:\n#   kubectl create secret generic {secret} {literals}\n"


def _documents(comment: str, *manifests: Manifest) -> str:
    return comment + str(yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=4096))


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError("--name is up to 40 of a-z, 0-9 and hyphens, and starts with a letter.")
