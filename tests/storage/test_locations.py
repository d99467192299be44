import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from raytrain import InputError
from raytrain.commands.statistics import write_statistics
from raytrain.config.stages import jobs_from
from raytrain.data.io.sources import find_sources
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.runs.callbacks import Callback
from raytrain.storage import locate
from raytrain.storage.cache import cached


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path):
    return locate(tmp_path if request.param == "disk" else request.getfixturevalue("bucket"))


def test_files_and_folders(root):
    assert (root / "none").read() is None and (root / "none").files() == []
    (root / "a/b c/é.txt").write(b"one")
    (root / "a/z").write_json({"n": 1})
    (root / "ab").write(b"")
    assert (root / "a").files() == ["b c/é.txt", "z"]
    assert (root.folders(), (root / "a").folders(), (root / "none").folders()) == (["a"], ["b c"], [])
    assert (root / "a/z").parent == root / "a"
    assert (root / "a/z").is_file() and not (root / "a").is_file()
    (root / "moved/old").write(b"")
    (root / "a").move_to(root / "moved")
    assert root.files() == ["ab", "moved/b c/é.txt", "moved/z"]
    assert ((root / "moved").fetch() / "b c/é.txt").read_bytes() == b"one"
    (root / "moved").delete()
    assert root.files() == ["ab"]


def test_a_fetched_copy_is_never_stale(root):
    for content in (b"one", b"two"):
        (root / "folder/file").write(content)
        assert (root / "folder/file").fetch().read_bytes() == content
        assert ((root / "folder").fetch() / "file").read_bytes() == content


def test_data_by_glob(root):
    for name in ("a.csv", "b.csv", "c.txt"):
        (root / name).write(name.encode())
    assert [source.path.read_text() for source in find_sources(["*.csv"], str(root))] == ["a.csv", "b.csv"]


def test_one_of_many_creates_a_file(root):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: (root / "file").create(b"%d" % n), range(8)))
    assert won.count(True) == 1 and (root / "file").read() == b"%d" % won.index(True)


def test_a_failed_build_leaves_nothing_and_a_good_one_is_reused(root):
    def failing(folder):
        (folder / "half").write_text("")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached(root, "kind", "key", failing)
    assert root.files() == []
    built = cached(root, "kind", "key", lambda folder: (folder / "whole").write_text(""))
    assert cached(root, "kind", "key", failing) == built and built.files() == ["whole"]


def test_writing_from_an_offset(root):
    file = root / "new/log"
    assert [file.write_from(0, b"abc"), file.write_from(3, b"def"), file.write_from(2, b"X")] == [3, 6, 3]
    assert (file.read(), file.read_part(1, 9), file.read_part(3, 9)) == (b"abX", b"bX", b"")
    file.delete()
    assert file.write_from(3, b"end") == 3 and file.read() == b"end"


def test_the_umask_decides_who_may_read_what_is_stored(project):
    before = os.umask(umask := 0o007)
    try:
        stages = {"tuned": {"layers": [0]}, "release": {"export": {"max_drop": 1}}}
        job = project.job(train__steps=2)
        result = run_jobs(jobs_from(project.staged(job, **stages)), Callback(), in_this_process)
        Path(result.model).chmod(0o700)
        locate(result.model).copy_to(locate(job.storage) / "copy")
        Path(result.model).chmod(0o777 & ~umask)
        write_statistics(result.stages["tuned"].model, None, (), "regmean", 4, f"{job.storage}/grams.safetensors")
    finally:
        os.umask(before)
    stored = list(Path(job.storage).rglob("*"))
    assert {"model.safetensors", "weights.safetensors", "model.onnx"} <= {path.name for path in stored}
    wrong = [path for path in stored if path.stat().st_mode & 0o777 != (0o777 if path.is_dir() else 0o666) & ~umask]
    assert not wrong


def test_other_schemes_are_refused():
    with pytest.raises(InputError, match="s3://bucket/prefix"):
        locate("ftp://bucket")
