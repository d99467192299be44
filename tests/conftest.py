import functools
import os

from raytrain.process import collect_less_often

collect_less_often()

# Before anything is imported: no test may reach a hub, a metadata address or the user's own cluster and credentials.
for name in [name for name in os.environ if name.startswith("AWS_") or name in ("RAY_ADDRESS", "RAYTRAIN_STORAGE")]:
    del os.environ[name]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of Ray's many processes compiles the package again
os.environ.update(
    HF_HUB_OFFLINE="1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    RAY_USAGE_STATS_ENABLED="0",
    OMP_WAIT_POLICY="PASSIVE",  # two tests run at once, and a thread that spins takes the other's core
    RAY_worker_niceness="0",  # or the other test starves Ray's workers
    CUDA_VISIBLE_DEVICES=os.environ.get("TEST_CARD", ""),
)

import hypothesis  # noqa: E402
import pytest  # noqa: E402

from tests.rigs.models import Models  # noqa: E402
from tests.rigs.project import Project, run  # noqa: E402
from tests.rigs.servers import running_s3  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["RAYTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory, models):
    """`trained("ner")` is the folder of a model that has learnt that task. Its dev data is `corpora`'s for seed 1."""

    @functools.cache
    def folder_for(task, model=None):
        project = Project(tmp_path_factory.mktemp(task), models)
        train = {"steps": 100, "batch_size": 24, "micro_batch": 24, "lr": 1e-2, "eval_every": 100}
        if task == "extractive_summarization":  # after 100 steps, most seeds are still on a plateau
            train |= {"steps": 200, "lr": 5e-3, "eval_every": 200}
        keys = {"config": {"dropout_rate": 0.0}} if task == "sentscore" else {}
        return run(project.job(task, (480, 24), model, train=train, **keys)).model

    return folder_for


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr("raytrain.pipeline.benchmark.TIMED_SECONDS", 1e-6)


@pytest.fixture
def project(tmp_path, models):
    return Project(tmp_path, models)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The address of an empty prefix on a real S3 server."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server.new_prefix()


@pytest.fixture
def command(capfd):
    """Calls a command in this process, and gives its exit status, its output and its errors."""
    from raytrain.cli.app import main

    def call(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        return ending.value.code, *capfd.readouterr()

    return call
