import pytest

from raytrain import InputError
from raytrain.config.job import Interval
from raytrain.config.loading import dump_job, job_from, parse_job

JOB = "task: classification\nmodel: some/model\ndata:\n  train: train.csv\n"


@pytest.fixture
def load(project):
    return lambda extra="", *overrides: job_from(project.write("jobs/clauses.yaml", JOB + extra), overrides)


def test_defaults(load, project):
    job = load()
    assert (job.name, job.model, job.cluster.workers) == ("clauses", "some/model", (1, 1))
    assert job.data.train == (str(project.folder / "jobs/train.csv"),)
    assert job.storage.endswith("/raytrain-runs") and "~" not in job.storage


def test_yaml_1_2_scalars(load):
    job = load("  text: no\nname: 2026-01-31\ntrain: {lr: 2e-5}\ncheckpoint:\n")
    assert (job.train.lr, job.data.text, job.name, job.checkpoint.keep) == (2e-5, "no", "2026-01-31", 2)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("train: {learning_rte: 1}", "unknown key train.learning_rte. Did you mean train.lr?"),
        ("train: {epoch: 1}", "Did you mean train.epochs?"),
        ("batch_size: 8", "Did you mean train.batch_size?"),
        ("train: {lr: fast}", "train.lr: input should be a valid number"),
        ("train: {lr: .nan}", "train.lr"),
        ("train: {epochs: 1, steps: 5}", "both set"),
        ("train: {zero: 2, exact: true}", "train.exact cannot hold"),
        ("train: {zero: 2, offload: all}", "at least 3"),
        ("train: 3", "train: expected keys and values"),
        ("cluster: {workers: [4, 2]}", "1 <= min <= max"),
        ("cluster: {workers: 100000}", "<= 1024"),
        ("cluster: {workers: 3, replica: 2}", "multiple of cluster.replica"),
        ("cluster: {gpus: 4}", "raise cluster.workers"),
        ("checkpoint: {every: soon}", "such as 30s"),
        ("name: ../up", "name: use up to 128"),
        ("  encoding: klingon", "not an encoding"),
        ("  dev: d.csv\n  split: {dev: 0.1}", "both set"),
        ("  split: {dev: 0.5, test: 0.5}", "less than 1"),
        ("task: ner", "line 5: not valid YAML"),
        ("\ttrain: {}", "line 5: not valid YAML"),
        ("name: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_mistakes_are_named(load, extra, message):
    with pytest.raises(InputError) as error:
        load(extra + "\n")
    assert message in str(error.value) and "clauses.yaml" in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "not a job file"), ("a,b\n" * 300_000, "larger than 1 MB"), ("task: é".encode("latin-1"), "not UTF-8")],
    ids=["empty", "large", "latin-1"],
)
def test_files_that_are_not_jobs(project, content, message):
    with pytest.raises(InputError, match=message):
        job_from(project.write("job.yaml", content))


def test_a_bom_and_crlf_change_nothing(load, project):
    clean = load()
    assert job_from(project.write("jobs/clauses.yaml", "\ufeff" + JOB.replace("\n", "\r\n"))) == clean


def test_overrides(load, project, monkeypatch):
    monkeypatch.chdir(project.folder)
    overrides = "train.lr=1e-4", "train.steps=7", "cluster.workers=[1,3]", "name=007", "data.train=*.csv"
    job = load("train: {epochs: 2}\n", *overrides)
    assert (job.train.lr, job.train.steps, job.train.epochs) == (1e-4, 7, None)
    assert (job.cluster.workers, job.name) == ((1, 3), "007")
    assert job.data.train == (str(project.folder / "*.csv"),)  # typed paths start where they were typed


@pytest.mark.parametrize("override", ["train.lr", "task.kind=1"])
def test_malformed_overrides(load, override):
    with pytest.raises(InputError, match=r"key=value|holds a value"):
        load("", override)


def test_a_stored_job_reads_back_the_same(load):
    job = load("  separator: tab\n  columns: [text, 'null', '1']\ntrain: {lr: 2e-5}\ncluster: {workers: [1, 4]}\n")
    assert parse_job(dump_job(job), "stored") == job


def test_intervals():
    parsed = [Interval.parse(value) for value in (100, "30s", "5m", "1.5h")]
    assert parsed == [Interval(steps=100), Interval(seconds=30), Interval(seconds=300), Interval(seconds=5400)]


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("```yaml\ntask: ner\n```\n", "Line 1 is a Markdown fence"),
        ("task: ner\ndata:\n\ttrain: a.csv\n", "Line 3 is indented with a tab"),
        ("task:\N{NO-BREAK SPACE}ner\nmodel: bert\n", "Line 1 has a no-break space"),
    ],
)
def test_what_pasting_leaves_behind_is_named(tmp_path, text, hint):
    (tmp_path / "job.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=hint):
        job_from(tmp_path / "job.yaml")
