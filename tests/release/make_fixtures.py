"""Makes `stored/`: what a user of the first release, commit 8920664, may have on disk.

Run it only with that commit's code, from a checkout of it: `PYTHONPATH=. python path/to/make_fixtures.py`. What a
later release stores belongs in a folder of its own. The data is made up by `tests/rigs/corpora.py`.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import tempfile
from pathlib import Path

import torch
import transformers

import raytrain
from raytrain.config.loading import parse_job
from raytrain.config.stages import jobs_from
from raytrain.pipeline import identity
from raytrain.pipeline.running import in_this_process
from raytrain.pipeline.stages import run_jobs
from raytrain.pipeline.statistics import write_statistics
from raytrain.tasks import BUILT_IN
from raytrain.tasks.pretrained import save_model
from raytrain.training.journal import Watcher
from tests.rigs import corpora, sweeps
from tests.rigs.project import lines, stopping_when

STORED = Path(__file__).with_name("stored")
ROOT = "/ROOT"
"""Stands for the folder that the files were made in."""

DATA = {"train": "data/train.jsonl", "dev": "data/dev.jsonl", "max_length": 24}
USUAL = {"storage": "runs", "task": "classification", "model": "./base", "data": DATA, "checkpoint": {"keep": 1}}
TRAIN = {"batch_size": 8, "lr": 0.01}
JOBS = {
    "exact": USUAL | {"train": TRAIN | {"exact": True, "keep_best": False}},
    "adapted": USUAL | {"lora": {"rank": 2}, "train": TRAIN | {"exact": True}},
    "staged": USUAL
    | {
        "train": TRAIN,
        "stages": {
            "texts": {"corpus": {}},
            "teacher": {},
            "student": {"distill": {"teacher": "@teacher"}},
            "small": {"export": {"max_drop": 1, "int8": False}},
        },
    },
    "two": USUAL
    | {
        "train": TRAIN | {"steps": 6, "eval_every": 3, "keep_best": False},
        "stages": {"adapt": {"task": "mlm"}, "tune": {"model": "@adapt"}},
    },
    "sweep": {"job": "two.yaml", "space": {"stages.tune.train.lr": {"grid": [0.01, 0.003, 0.001]}}},
}
TEXTS = ["the bank and the loan", "a fever in the clinic"]


def write_inputs():
    Path("data").mkdir()
    for split, rows in {"train": corpora.classification(32), "dev": corpora.classification(9, 1)}.items():
        Path(f"data/{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, keys in JOBS.items():
        Path(f"{name}.yaml").write_text(json.dumps(keys, indent=2) + "\n")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *corpora.WORDS]
    tokenizer = transformers.BertTokenizer(vocab={piece: number for number, piece in enumerate(pieces)})
    size = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=len(pieces), max_position_embeddings=24, initializer_range=0.3, **size)
    torch.manual_seed(0)
    save_model(transformers.BertForMaskedLM(config), Path("base"))
    tokenizer.save_pretrained("base")


def run(job, overrides=(), venue=in_this_process):
    return run_jobs(jobs_from(job, overrides), Watcher(), venue)


def half_finished_runs():
    """Returns the losses of the same runs, had nobody stopped them."""
    losses = {}
    for name in ("exact", "adapted"):
        with contextlib.suppress(raytrain.Stopped):
            run(f"{name}.yaml", venue=stopping_when(lambda status: status.step >= 5))
        run(f"{name}.yaml", elsewhere := {"storage": "scratch"})
        losses[name] = [line["loss"] for line in lines(jobs_from(f"{name}.yaml", elsewhere))]
    return losses


def half_finished_sweep():
    with contextlib.suppress(raytrain.Stopped):
        sweeps.tune("sweep.yaml", on_report=sweeps.stopping_after(1))


def index():
    Path("papers").mkdir()
    Path("papers/loans.txt").write_text("the bank of alice and the loan")
    Path("papers/health.txt").write_text("the old case of bruno in the clinic")
    models = []
    for task in ("retrieval", "question_answering"):
        rows = Path(f"scratch/{task}.jsonl")
        rows.write_text("".join(json.dumps(row) + "\n" for row in corpora.BY_TASK[task](16)))
        keys = {"name": task, "storage": "scratch", "task": task, "data": {"train": str(rows), "max_length": 24}}
        models.append(run(USUAL | keys | {"train": TRAIN}).model)
    raytrain.index("papers", *models, "index")
    return raytrain.load("index").predict(["the first"])


def fingerprints():
    return {
        str(file.parent): identity.fingerprint(
            parse_job(file.read_text(), ""), json.loads(file.with_name("inputs.json").read_text())
        )
        for file in sorted(Path("runs").rglob("job.yaml"))
    }


def public_names():
    names = [f"raytrain:{name}" for name in raytrain.__all__] + list(BUILT_IN.values())
    return {"names": names, "tasks": BUILT_IN}


def keep(here):
    """What can be made again is left out, and so are the checkpoints of finished runs."""
    shutil.rmtree(STORED, ignore_errors=True)
    left_out = shutil.ignore_patterns("scratch", "papers", "tensorboard", "lease", ".cache", "experiment_state*")
    shutil.copytree(here, STORED, ignore=left_out)
    for finished in STORED.rglob("result.json"):
        shutil.rmtree(finished.with_name("checkpoints"), ignore_errors=True)
    for file in (file for file in STORED.rglob("*") if file.is_file()):
        content = file.read_bytes()
        if file.suffix in (".json", ".jsonl", ".yaml", ".md"):
            file.write_bytes(content := content.replace(bytes(here), ROOT.encode()))
        assert not re.search(rb"/(tmp|home|usr|work)/", content), file
        assert f'"{socket.gethostname()}"'.encode() not in content, file


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["RAYTRAIN_CACHE"] = f"{folder}/scratch/cache"
        write_inputs()
        expected = {"losses": half_finished_runs(), "answers": index()} | public_names()
        staged = run("staged.yaml")
        expected["predictions"] = {
            stage: raytrain.load(staged.stages[stage].model).predict(TEXTS) for stage in ("teacher", "student", "small")
        }
        write_statistics(staged.stages["teacher"].model, None, (), "regmean", 8, "teacher.statistics")
        half_finished_sweep()
        expected |= {"texts": TEXTS, "fingerprints": fingerprints()}
        Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        keep(Path(folder))


if __name__ == "__main__":
    main()
