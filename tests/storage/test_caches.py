import json
import os
import shutil
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from raytrain.data.io.downloads import download
from raytrain.pipeline.plan import make_plan, materialize
from raytrain.storage import locate
from raytrain.storage.cache import ABANDONED_AFTER_SECONDS, cached
from tests.rigs.damage import HARM, flip_the_middle
from tests.rigs.servers import serving

BUILDER = """
import sys
from raytrain.storage import locate
from raytrain.storage.cache import cached
from raytrain.storage.local import scratch_folder
def build(folder):
    (folder / "half").write_text("half")
    with scratch_folder() as scratch:
        print(scratch, flush=True)
        sys.stdin.readline()
cached(locate(sys.argv[1]), "kind", sys.argv[2], build)
"""


def fill(folder):
    (folder / "a").write_bytes(b"one" * 5000)
    (folder / "b").write_bytes(b"two")


def contents(folder):
    return {name: (folder / name).read() for name in folder.files()}


@pytest.mark.parametrize("harm", [*HARM.values(), flip_the_middle])
def test_a_damaged_folder_is_made_again(tmp_path, caplog, harm):
    first = cached(locate(tmp_path), "kind", "key", fill)
    expected = contents(first)
    harm(first.path / "a")
    second = cached(locate(tmp_path), "kind", "key", fill)
    assert contents(second) == expected and not first.files() and f"The cache {first} is made again" in caplog.text
    assert cached(locate(tmp_path), "kind", "key", pytest.fail) == second


@pytest.mark.parametrize("harm", ["cut", "nuls", "emptied"])
def test_a_damaged_pointer_costs_a_reader_nothing(tmp_path, caplog, harm):
    first = cached(locate(tmp_path), "kind", "key", fill)
    HARM[harm](tmp_path / ".cache/kind/key.txt")
    second = cached(locate(tmp_path), "kind", "key", fill)
    assert contents(second) == contents(first) != {} and "key.txt is damaged" in caplog.text
    assert cached(locate(tmp_path), "kind", "key", pytest.fail) == second


def test_a_folder_in_s3_that_lost_a_file_and_a_damaged_copy_of_it(bucket, caplog):
    first = cached(locate(bucket), "kind", "key", fill)
    (first / "b").delete()
    second = cached(locate(bucket), "kind", "key", fill)
    assert second.files() == ["a", "b"] and "it has no b" in caplog.text
    for harm in HARM.values():
        harm(second.fetch() / "a")
        assert (second.fetch() / "a").read_bytes() == b"one" * 5000
    assert caplog.text.count("is fetched again") == len(HARM) - 1


def test_caches_with_no_list_of_their_files_are_used_unless_they_are_damaged(project, caplog):
    """The first release wrote no lists."""

    def laid_in():
        for listing in Path(job.storage).rglob("*.files"):
            listing.unlink()
        run_spec = materialize(make_plan(job))[0]
        return {"data": run_spec.data.location, "model": run_spec.model}

    job = project.job()
    found = laid_in()
    expected = {kind: contents(folder) for kind, folder in found.items()}
    assert laid_in() == found and not caplog.text
    files = [("data", "dev-00000.arrow"), ("data", "summary.json"), ("model", "model.safetensors")]
    for harm in ("cut", "nuls", "deleted"):
        for kind, name in [*files, ("model", "tokenizer.json")]:
            caplog.clear()
            HARM[harm](found[kind].path / name)
            found = laid_in()
            assert contents(found[kind]) == expected[kind] and caplog.text.count("is made again") == 1


def test_damaged_tokens_are_made_again(project, caplog):
    job = project.job("mlm", (60,), data__split={"dev": 0.2})
    make_plan(job)
    cache_dir = locate(job.storage) / ".cache/tokens"
    expected = contents(cache_dir)
    harms = [(name, HARM[harm]) for name in expected for harm in ("cut", "nuls", "deleted")]
    for name, harm in [*harms, (next(name for name in expected if name.endswith(".tokens")), flip_the_middle)]:
        caplog.clear()
        harm(cache_dir.path / name)
        make_plan(job)
        assert contents(cache_dir) == expected
        assert "are made again" in caplog.text or (name.endswith(".json") and harm is HARM["deleted"])


def test_a_damaged_download_is_not_vouched_for_by_its_etag(caplog):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            unchanged = self.headers.get("If-None-Match") == '"1"'
            answers.append(unchanged)
            self.send_response_only(304 if unchanged else 200)
            self.send_header("ETag", '"1"')
            self.end_headers()
            self.wfile.write(b"" if unchanged else b"text\n" * 10)

    answers = []
    with serving(Handler) as url:
        file = download(f"{url}/a.txt")
        for target in (file, file.parent.parent / "etag"):
            for harm in HARM.values():
                harm(target)
                assert download(f"{url}/a.txt").read_bytes() == b"text\n" * 10
        download(f"{url}/a.txt")
    assert answers[-1] and "is fetched again" in caplog.text


def test_only_the_drafts_of_dead_builders_are_removed(tmp_path):
    def start(key):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", BUILDER, tmp_path, key], **pipes)

    def keys():
        return sorted({path.name.partition("-")[0] for path in cache_dir.glob("*-*")})

    cache_dir, long_ago = tmp_path / ".cache/kind", time.time() - ABANDONED_AFTER_SECONDS - 60
    with start("killed") as killed:
        scratch = Path(killed.stdout.readline().strip())
        killed.kill()
    assert keys() == ["killed"] and scratch.is_dir()
    with start("live") as live:
        live.stdout.readline()
        assert keys() == ["live"] and not scratch.exists()
        released = cached(locate(tmp_path), "kind", "released", fill).path
        released.with_suffix(".files").unlink()
        for name, began in [("far", time.time()), ("farold", long_ago), ("unmarked", None), ("unmarkedold", None)]:
            shutil.copytree(released, cache_dir / f"{name}-00000000")
            if began:
                (cache_dir / f"{name}-00000000.draft").write_text(
                    json.dumps({"pid": 1, "pids": ["far"], "time": began})
                )
        for file in cache_dir.glob("*/*"):
            if not file.parent.name.startswith("unmarked-"):
                os.utime(file, (long_ago, long_ago))
        cached(locate(tmp_path), "kind", "new", fill)
        assert keys() == ["far", "live", "new", "released", "unmarked"]
        live.communicate("\n")
    assert cached(locate(tmp_path), "kind", "live", pytest.fail).files() == ["half"]
