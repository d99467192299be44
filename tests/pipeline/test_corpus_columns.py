"""The corpus stage keeps columns and filters by them, so that a labelled task can follow it."""

import json
from pathlib import Path

import pytest

from raytrain import InputError
from raytrain.config.stages import jobs_from
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from tests.rigs import corpora
from tests.rigs.project import Recorder


def test_a_filtered_corpus_trains_a_classifier(project):
    rows = [
        row | {"id": f"n{n}", "year": (2019, "2020.0", None)[n % 4 % 3]}
        for n, row in enumerate(corpora.classification(40))
    ]
    job = project.job(rows=[rows], train__steps=2)

    def run(**section):
        keys = project.staged(job, clean={"corpus": section}, learn={"data": {"train": "@clean"}})
        return run_jobs(jobs_from(keys), Recorder(), in_this_process).stages

    with pytest.raises(InputError, match=r"no 'court' among .* corpus\.where"):
        run(where={"court": 1})
    stages = run(keep=["label", "id"], where={"Year": [2020], "label": ["LAW", "health"]})
    (file,) = Path(stages["clean"].output).iterdir()
    wanted = [row for row in rows if row["year"] == "2020.0" and row["label"] != "finance"]
    assert list(map(json.loads, file.read_text().splitlines())) == [
        {key: row[key] for key in ("text", "label", "id")} for row in wanted
    ]
    assert stages["clean"].corpus["documents"]["filtered_out"] == 40 - len(wanted) and stages["learn"].steps == 2
