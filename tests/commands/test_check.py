from types import SimpleNamespace

import pytest

import raytrain
from raytrain import InputError
from raytrain.pipeline import defaults, working_dir
from tests.rigs import corpora
from tests.rigs.project import changed, run


def warnings(job):
    return "\n".join(raytrain.check(job).warnings)


def test_the_report(project):
    train = [{"text": "the " * (n + 1), "label": str(n % 2 * 8 + 2)} for n in range(40)]
    test = [{"text": "THE  the", "label": "2"}, {"text": "case", "label": "9"}, {"text": "", "label": "2"}]
    check = raytrain.check(project.job(rows=(train, 0, test), data__bad_rows="skip"))
    assert (check.examples, check.labels) == ({"train": 40, "dev": 0, "test": 2}, ["2", "9", "10"])
    assert check.lengths["train"] == {"median": 22, "p95": 40, "longest": 42, "total": 900}
    assert (check.truncated["train"], check.overlap, check.bad_rows) == (10, {"test": 1}, 1)
    for part in ("test.jsonl:3: the text is empty", "1 of the 2 test texts are also in train", "cut to 32", "'9'"):
        assert part in "\n".join(check.warnings)


def test_labels_that_differ_in_case(project):
    assert "'LAW'" in warnings(project.job(rows=[[*corpora.classification(9), {"text": "a", "label": "LAW"}]]))


def test_workers_are_capped_at_the_micro_batches(project):
    check = raytrain.check(project.job(cluster__workers=[6, 8]))
    assert check.workers == (4, 4) and "at most 4 of its 8 workers" in check.warnings[-1]


def test_the_default_micro_batch_ignores_the_cluster(project):
    jobs = [project.job(train={"batch_size": 64}, cluster__workers=workers) for workers in (1, 3, 16)]
    assert {raytrain.check(job).micro_batch for job in jobs} == {16}


BASE = {"hidden_size": 768, "num_hidden_layers": 12}, 110e6
LARGE = {"hidden_size": 4096, "num_hidden_layers": 32}, 7e9


@pytest.mark.parametrize(
    ("model", "keys", "usual_length", "expected"),
    [
        (BASE, {}, 40, 8),
        (BASE, {"cluster__gpus": 1}, 40, 32),
        (BASE, {"cluster__gpus": 1}, 512, 4),
        (BASE, {"cluster__gpus": 1, "train__batch_size": 256}, 128, 32),
        (BASE, {"cluster__replica": 8}, 40, 4),
        (BASE, {"cluster__replica": 8, "cluster__gpus": 1}, 40, 4),
        (LARGE, {}, 512, 1),
        (LARGE, {"cluster__gpus": 1}, 512, 4),
        (LARGE, {"cluster__gpus": 1, "train__precision": "fp32"}, 512, 2),
        (LARGE, {"train__precision": "bf16"}, 512, 2),
    ],
)
def test_the_default_micro_batch_suits_what_the_job_says_of_its_hardware(project, model, keys, usual_length, expected):
    model_spec = SimpleNamespace(config=SimpleNamespace(**model[0]), parameters=model[1])
    for workers in (8, 64):
        job = project.job(train={"batch_size": 32}, cluster__workers=workers, **keys)
        assert defaults.micro_batch_for(job, model_spec, job.train.batch_size, 512, usual_length) == expected


@pytest.mark.parametrize(("cards", "address", "expected"), [(1, "", 16), (0, "", 4), (8, "", 4), (1, "head:6379", 4)])
def test_a_job_that_names_no_hardware_suits_a_machines_only_card(project, monkeypatch, cards, address, expected):
    job = project.job(train={"batch_size": 16}, cluster__gpus="auto")
    monkeypatch.setattr("torch.cuda.device_count", lambda: cards)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda device: SimpleNamespace(total_memory=16 << 30))
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert raytrain.check(job).micro_batch == expected


def test_a_run_that_moves_to_gpus_keeps_its_micro_batch(project):
    job = project.job(train={"batch_size": 16, "steps": 2})
    on_gpus = changed(job, cluster__gpus=1)
    assert (raytrain.check(job).micro_batch, raytrain.check(on_gpus).micro_batch) == (4, 16)
    run(job)
    assert raytrain.check(on_gpus).micro_batch == 4


def test_data_that_a_submitted_job_would_not_get(project, monkeypatch):
    job = project.job()
    monkeypatch.chdir(project.folder)
    assert "ray job submit" not in warnings(job)
    with project.write("weights.bin", b"").open("wb") as large:
        large.truncate(working_dir.UPLOAD_LIMIT_BYTES + 1)
    assert "its largest file is weights.bin" in warnings(job)
    project.write(".gitignore", "*.bin\ntrain.*\n")
    assert "leave out train.jsonl, because .gitignore" in warnings(job) and "weights.bin" not in warnings(job)


def test_storage_inside_a_submitted_jobs_upload(project):
    with pytest.raises(InputError, match="Ray deletes"):
        raytrain.check(project.job(storage=project.folder / "runtime_resources/working_dir_files/_ray_pkg_1/runs"))
