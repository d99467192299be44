from pathlib import Path

import datasets
import pytest

from raytrain import InputError
from raytrain.data.io.sources import find_sources
from tests.rigs.servers import web_server


def test_globs_follow_the_shell(project):
    for name in ("a.csv", "b.csv", "c.tsv", "deep/d.csv", "[x].csv"):
        project.write(name, "")

    def found(*patterns):
        return [Path(source.name).name for source in find_sources(patterns, str(project.folder))]

    assert found("?.csv", "c.tsv") == ["a.csv", "b.csv", "c.tsv"]
    assert found("**/?.csv") == ["a.csv", "b.csv", "d.csv"]
    assert found("[x].csv") == ["[x].csv"]
    with pytest.raises(InputError, match=r"No data at .*\*\.json"):
        found("*.json")


def test_a_web_file_is_fetched_again_when_it_changes(project):
    with web_server(project.folder) as url:
        for content in ("first", "second"):
            project.write("my data.csv", content)
            [source] = find_sources(["my%20data.csv?signature=secret"], url)
            assert (source.path.read_text(), source.suffix) == (content, ".csv")
            assert "secret" not in source.name


def test_web_faults(project):
    project.write("page.html", "<html>")
    with web_server(project.folder) as url:
        with pytest.raises(InputError, match="answered 404"):
            find_sources([f"{url}/none.csv"])
        with pytest.raises(InputError, match="is a web page"):
            find_sources([f"{url}/page.html"])


def test_a_hub_dataset_has_its_class_numbers_replaced_by_names(project, monkeypatch):
    """`datasets` reads a folder called owner/name as it reads that repository."""
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])})
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}, features)
    rows.to_parquet(project.folder / "owner/set/train.parquet")
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", project.folder / "cache")
    [source] = find_sources(["train"], "hf://owner/set")
    assert source.path.read_text() == '{"text": "a", "label": "yes"}\n{"text": "b", "label": "no"}\n'
    with pytest.raises(InputError, match="Cannot load hf://owner/set/dev"):
        find_sources(["hf://owner/set/dev"])
