from concurrent.futures import ThreadPoolExecutor

import pytest

from raytrain import InputError, StorageError
from raytrain.data.sources import find_sources
from raytrain.storage import locate
from raytrain.storage.cache import cached
from tests.rigs.servers import failing_proxy


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path):
    return locate(tmp_path if request.param == "disk" else request.getfixturevalue("bucket"))


def test_files_and_folders(root):
    assert (root / "none").read() is None and (root / "none").files() == []
    (root / "a/b c/é.txt").write(b"one")
    (root / "a/z").write_json({"n": 1})
    (root / "ab").write(b"")
    assert (root / "a").files() == ["b c/é.txt", "z"]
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


def test_s3_requests_are_retried(bucket, s3_server, monkeypatch):
    failures = [True] * 3
    with failing_proxy(s3_server.port, lambda *_: failures and failures.pop()) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        (locate(bucket) / "file").write(b"kept")
        assert not failures and (locate(bucket) / "file").read() == b"kept"


def test_wrong_keys_and_buckets_are_named(bucket, monkeypatch):
    with pytest.raises(StorageError, match="s3://no-such-bucket/file"):
        locate("s3://no-such-bucket/file").read()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StorageError, match=f"Cannot write {bucket}/file"):
        (locate(bucket) / "file").write(b"")


def test_other_schemes_are_refused():
    with pytest.raises(InputError, match="s3://bucket/prefix"):
        locate("gs://bucket")
