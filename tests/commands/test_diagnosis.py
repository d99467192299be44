"""The doctor's judgements, on reports written by hand, and what it reads on a node."""

import pickle

import pytest

from raytrain.cluster.probes.actor import Probe
from raytrain.cluster.probes.reports import AllReduce, NodeReport, ProbeFailure, StorageReport
from raytrain.commands import diagnosis
from raytrain.commands.doctor import node_memory
from raytrain.config.job import Cluster
from raytrain.config.loading import job_from
from raytrain.storage import locate

DRIVER = {"python": "3.11", "raytrain": "abc", "torch": "2.13.0+cpu", "transformers": "5.27.1", "numpy": "2.3.0"}
SILENCE = ProbeFailure("no answer in 45 s", silent=True)
SOUND = StorageReport(shared=True)


def job(**keys):
    overrides = {key.replace("__", "."): value for key, value in keys.items()}
    return job_from({"task": "mlm", "model": "bert", "data": {"train": "x"}}, overrides)


def node(name="a", cpus=8, gpus=1, free=None, **answers):
    resources = {"CPU": cpus, "GPU": gpus}
    sound = {"versions": DRIVER | {"torch": "2.13.0+cu130"}, "cuda": "13.0", "computes": True, "storage": SOUND}
    sound["cards"] = [("NVIDIA H100", "580.65.06")] * gpus
    return NodeReport(name, resources, resources | (free or {}), **sound | answers)


def assert_finds(findings, verdict, words, nodes=None):
    (finding,) = findings
    assert finding.verdict == verdict and words in f"{finding.message} {finding.cure}", finding
    assert finding.cure or verdict in ("ok", "skipped")
    assert nodes is None or finding.nodes == nodes


@pytest.mark.parametrize(
    ("cluster", "nodes", "can_grow", "verdict", "words"),
    [
        ({"workers": [2, 8]}, [node(gpus=2), node()], None, "ok", "room for 3 workers of 1 CPU and 1 GPU"),
        ({"workers": 2}, [node(), node(free={"GPU": 0.5})], False, "warning", "busy: 1 could start now"),
        ({"workers": 2}, [node(cpus=0, gpus=0)], True, "warning", "scaled to zero"),
        ({"workers": 2}, [node(cpus=0, gpus=0)], None, "warning", "Unless an autoscaler"),
        ({"workers": 2}, [node()], True, "warning", "will wait for more nodes"),
        ({"workers": 2}, [node()], False, "failed", "wait for ever"),
        ({"workers": 4, "replica": 4}, [node(gpus=3), node(gpus=3)], False, "failed", "room for 0"),
        ({"workers": 5, "gpus": 0.4}, [node(gpus=2)], False, "failed", "room for 4"),
    ],
)
def test_room(cluster, nodes, can_grow, verdict, words):
    assert_finds(diagnosis.judge_room(Cluster(**{"gpus": 1} | cluster), nodes, can_grow), verdict, words)


@pytest.mark.parametrize(
    ("answers", "verdict", "words"),
    [
        ({"versions": DRIVER | {"torch": "2.12.0"}}, "failed", "Install torch 2.13.0 there"),
        ({"versions": DRIVER | {"numpy": "2.2.0"}}, "warning", "numpy is 2.2.0"),
        ({"versions": DRIVER | {"raytrain": "def"}}, "failed", "other code"),
        ({"versions": DRIVER | {"raytrain": None}}, "failed", "raytrain is not installed"),
        ({"versions": SILENCE}, "failed", "No process could be started"),
        ({"cuda": ProbeFailure("libcudnn.so.9: cannot open")}, "failed", "libcudnn"),
    ],
)
def test_versions(answers, verdict, words):
    assert_finds(diagnosis.judge_versions(DRIVER, [node()]), "ok", "torch 2.13.0")
    nodes = [node("a", **answers), node("b"), node("c", **answers)]
    assert_finds(diagnosis.judge_versions(DRIVER, nodes), verdict, words, ("a", "c"))


OLD = [("NVIDIA A10G", "535.183.01")]
NO_CUDA = ProbeFailure("CUDA is not available")


@pytest.mark.parametrize(
    ("answers", "verdict", "words"),
    [
        ({}, "ok", "2 x NVIDIA H100 with driver 580.65.06"),
        ({"cards": OLD, "computes": NO_CUDA}, "failed", "to 580 or later, or install a build of torch for CUDA 12"),
        ({"cards": OLD, "computes": None}, "failed", "The driver is 535.183.01"),
        ({"cards": OLD}, "ok", "1 x NVIDIA A10G"),
        ({"cards": OLD, "cuda": "12.8", "computes": None}, "skipped", "every GPU is in use"),
        ({"cuda": None, "computes": NO_CUDA}, "failed", "for CPUs only"),
        ({"cards": [], "computes": NO_CUDA}, "failed", "--gpus all"),
        ({"cards": ProbeFailure("Driver/library version mismatch"), "computes": NO_CUDA}, "failed", "reboot"),
        (
            {"computes": ProbeFailure("CUDA error: no kernel image is available")},
            "failed",
            "no kernels for the NVIDIA H100",
        ),
        ({"computes": ProbeFailure("CUDA error: out of memory")}, "failed", "a process outside Ray"),
        ({"computes": False}, "failed", "the product was wrong"),
        ({"gpus": 4, "cards": OLD}, "warning", "--num-gpus=1"),
    ],
)
def test_gpus(answers, verdict, words):
    nodes = [node("head", cpus=0, gpus=0, cuda=None), node("a"), node("b", **answers)]
    assert_finds(diagnosis.judge_gpus(job(), 1, nodes), verdict, words, () if verdict == "ok" else ("b",))


def test_gpus_that_would_lie_idle_or_differ_in_an_exact_run():
    idle = node(gpus=0, cards=OLD, computes=None)
    assert_finds(diagnosis.judge_gpus(job(), 0, [idle]), "warning", "would train on CPUs. The driver is 535")
    assert_finds(diagnosis.judge_gpus(job(cluster__gpus=0), 0, [idle]), "ok", "CPUs")
    assert_finds(diagnosis.judge_gpus(job(train__exact=True), 1, [node(), node(cards=OLD)]), "warning", "A10G")
    assert_finds(diagnosis.judge_gpus(job(), 1, [node(cpus=0, gpus=0)]), "skipped", "No node")


@pytest.mark.parametrize(
    ("storage", "found", "verdict", "words"),
    [
        ("/runs", StorageReport(shared=False), "failed", "that every node mounts"),
        ("/runs", SILENCE, "failed", "stalled mount"),
        ("/runs", ProbeFailure("Permission denied"), "failed", "the user that Ray runs as"),
        ("s3://b/p", StorageReport(True, intact=False), "failed", "other bytes"),
        ("s3://b/p", StorageReport(True, exclusive=False), "failed", "If-None-Match"),
        ("s3://b/p", StorageReport(True, lent_keys=True, lent_keys_expire=True), "warning", "temporary"),
        ("s3://b/p", ProbeFailure("Could not connect to the endpoint URL"), "failed", "firewall"),
        ("s3://b/p", ProbeFailure("SSL validation failed"), "failed", "AWS_CA_BUNDLE"),
        ("s3://b/p", ProbeFailure("AccessDenied"), "failed", "list, get, put and delete"),
    ],
)
def test_storage(storage, found, verdict, words):
    assert_finds(diagnosis.judge_storage(storage, SOUND, [node(), node("b", storage=found)]), verdict, words, ("b",))
    assert_finds(diagnosis.judge_storage(storage, found, [node(storage=None)]), verdict, words, ("the driver",))


def test_network():
    def judged(*answers, backend="gloo"):
        nodes = [node(str(rank), all_reduce=answer) for rank, answer in enumerate(answers)]
        return diagnosis.judge_network(Cluster(workers=4, backend=backend), AllReduce("gloo", 4, 10**8), nodes)

    assert_finds(judged(0.1, 0.12, 0.1, 0.1), "ok", "120 ms: 10.0 Gb/s")  # 150 MB over each link
    assert_finds(judged(2.0, 2.0, 2.0, 2.0), "warning", "train.exchange: bf16")
    assert_finds(judged(SILENCE, ProbeFailure("no eth9"), SILENCE), "failed", "GLOO_SOCKET_IFNAME", ("1",))
    assert_finds(judged(SILENCE, SILENCE), "failed", "open all TCP ports", ("0", "1"))
    assert_finds(judged(0.1, 0.1, 0.1, 0.1, backend="nccl")[1:], "skipped", "NCCL was not tried")


@pytest.mark.parametrize(
    ("keys", "available", "verdict", "words"),
    [
        ({}, 15e9, "failed", "keep to 106 replicas"),
        ({"cluster__replica": 8}, 15e9, "ok", "about 2.9 GB for 16 replicas"),
        ({"cluster__replica": 8}, 3e9, "warning", "Stop something else"),
        ({"train__zero": 2}, 15e9, "ok", "for 1 replica,"),
    ],
)
def test_the_heads_memory(keys, available, verdict, words):
    assert_finds(diagnosis.judge_memory(job(cluster__workers=128, **keys), 16e9, available), verdict, words)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [("0::", "", "memory.max", "anon"), ("4:memory:", "memory/", "memory.limit_in_bytes", "total_rss")],
)
def test_memory_is_what_any_cgroup_above_this_process_allows(project, line, folder, limit, used):
    project.write("proc/self/cgroup", f"3:cpu:/other\n{line}/job/step\n")
    project.write(f"sys/fs/cgroup/{folder}job/step/{limit}", "max\n")
    project.write(f"sys/fs/cgroup/{folder}job/{limit}", "5000\n")
    project.write(f"sys/fs/cgroup/{folder}job/memory.stat", f"file 3000\n{used} 1000\n")
    assert node_memory(project.folder) == (5000, 4000)


def test_a_probe_reads_nvidia_smi(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project.folder))
    assert Probe().cards() == []
    program = project.write("nvidia-smi", "#!/bin/sh\necho 'NVIDIA A10G, 535.183.01'\n")
    program.chmod(0o755)
    assert Probe().cards() == OLD
    program.write_text("#!/bin/sh\necho 'Failed to initialize NVML'; exit 18\n")
    with pytest.raises(RuntimeError, match="NVML"):
        Probe().cards()


def test_a_probe_notices_storage_that_is_not_shared_or_lets_a_file_be_created_twice(tmp_path):
    def tried():
        return StorageReport(**Probe().storage(pickle.dumps((locate(tmp_path), None))))

    assert not tried().shared
    (tmp_path / "seen").touch()
    assert tried() == StorageReport(shared=True, exclusive=False)  # the driver's `taken` was no obstacle
    assert tried() == SOUND and locate(tmp_path).files() == ["seen", "taken"]
