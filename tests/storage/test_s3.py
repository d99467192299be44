"""A real S3 server, behind a proxy that fails."""

import os
import signal
import threading
import time
from contextlib import ExitStack

import boto3
import pytest

from raytrain import InputError, Stopped, StorageError
from raytrain.runs.lease import Lease
from raytrain.storage import locate, retries
from tests.rigs.project import Recorder, run
from tests.rigs.servers import failing_proxy

LARGE = os.urandom(1 << 20) * 9


class Proxy:
    def __init__(self):
        self.requests, self.fails = [], lambda method, path: None

    def __call__(self, method, path):
        self.requests.append((method, path))
        return self.fails(method, path)

    def next(self, *faults, when=""):
        """Give these faults to the next requests whose method and path hold `when`."""
        left = list(faults)
        self.fails = lambda method, path: left and when in f"{method} {path}" and left.pop(0)
        return left

    def count(self, text):
        return sum(text in f"{method} {path}" for method, path in self.requests)


@pytest.fixture(scope="module")
def _one_proxy(s3_server):
    """A new address would need a new client, which is slow to make."""
    with failing_proxy(s3_server.port, proxy := Proxy()) as url:
        yield proxy, url


@pytest.fixture
def proxy(_one_proxy, bucket, monkeypatch):
    proxy, url = _one_proxy
    proxy.__init__()
    monkeypatch.setenv("AWS_ENDPOINT_URL", url)
    monkeypatch.setattr(retries, "_LONGEST_PAUSE_SECONDS", 0.01)
    return proxy


@pytest.fixture
def root(bucket):
    return locate(bucket)


def unfinished(root):
    listed = boto3.client("s3").list_multipart_uploads(Bucket=root.bucket, Prefix=f"{root.key}/")
    return [upload["Key"].removeprefix(f"{root.key}/") for upload in listed.get("Uploads", ())]


def test_an_outage_is_waited_out_for_minutes_by_default(root, proxy, monkeypatch, caplog):
    class Clock:
        now = 0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(retries, "time", clock := Clock())
    monkeypatch.setattr(retries, "_LONGEST_PAUSE_SECONDS", 60)
    proxy.fails = lambda *_: clock.now < 240
    (root / "file").write(b"kept")
    assert (root / "file").read() == b"kept" and caplog.text.count("Trying again for up to") == 1

    proxy.fails = lambda *_: True
    for seconds in (300, 7):
        clock.now = 0
        with pytest.raises(StorageError, match=f"Cannot read {root}/file: .*503"):
            (root / "file").read()
        assert clock.now == pytest.approx(seconds)
        monkeypatch.setenv("RAYTRAIN_S3_RETRY_SECONDS", "7")


def test_a_number_of_attempts_takes_the_place_of_the_deadline(root, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    proxy.fails = lambda *_: True
    with pytest.raises(StorageError):
        (root / "file").read()
    assert len(proxy.requests) == 3
    monkeypatch.setenv("RAYTRAIN_S3_RETRY_SECONDS", "5m")
    with pytest.raises(InputError, match="RAYTRAIN_S3_RETRY_SECONDS is '5m'"):
        (root / "file").read()


def test_wrong_keys_and_buckets_are_named_at_once(root, proxy, monkeypatch):
    with pytest.raises(StorageError, match="s3://no-such-bucket/file"):
        locate("s3://no-such-bucket/file").read()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StorageError, match=f"Cannot write {root}/file"):
        (root / "file").write(b"")
    assert len(proxy.requests) == 2


def test_an_address_that_never_answered_is_given_up_early(root, monkeypatch):
    with failing_proxy(0, lambda *_: True) as closed:
        monkeypatch.setenv("AWS_ENDPOINT_URL", closed)
    monkeypatch.setattr("raytrain.storage.s3_client.NEVER_REACHED_SECONDS", 0.1)
    monkeypatch.setenv("RAYTRAIN_S3_RETRY_SECONDS", "100000")
    with pytest.raises(StorageError, match="Could not connect"):
        (root / "file").read()


@pytest.mark.parametrize("fault", ["cut", "lost", 500, 429])
def test_every_read_is_retried(root, proxy, fault):
    file, content = root / "folder/file", os.urandom(5000)
    file.write(content)
    for read, expected in [
        (file.read, content),
        (lambda: file.read_part(10, 4000), content[10:4000]),
        (lambda: file.fetch().read_bytes(), content),
        (root.files, ["folder/file"]),
    ]:
        left = proxy.next(*[fault] * (6 if fault == "cut" else 2), when="GET")
        assert read() == expected and not left


def test_a_conflict_does_not_mean_that_the_file_exists(root, proxy):
    proxy.next(409, when="PUT")
    assert (root / "a").create(b"mine") and (root / "a").read() == b"mine"
    proxy.next("lost", when="PUT")
    assert (root / "b").create(b"mine")
    proxy.next(409, when="PUT")
    assert not (root / "b").create(b"another's")


def test_large_content_goes_in_parts_and_only_a_failed_part_goes_again(root, proxy):
    proxy.next(503, when="partNumber=2")
    (root / "file").write(LARGE)
    assert (proxy.count("partNumber=1"), proxy.count("partNumber=2")) == (1, 2)
    assert (root / "file").read() == LARGE and not unfinished(root)


def test_a_large_file_is_appended_to_without_being_fetched(root, proxy, monkeypatch):
    monkeypatch.setattr("raytrain.storage.s3._COPIED_PART_BYTES", 6 << 20)
    (file := root / "log").write(LARGE + LARGE[:4_000_000])
    proxy.requests.clear()
    proxy.next("lost", when="POST")
    for offset, content in [(12_000_000, b"new"), (12_000_003, b"er"), (12_000_004, b"")]:
        assert file.write_from(offset, content) == offset + len(content)
    assert not proxy.count("GET") and file.read() == (LARGE * 2)[:12_000_000] + b"newe"

    proxy.next(501, when="partNumber")  # a store that cannot copy a part
    assert file.write_from(6_000_000, b"end") == 6_000_003 and file.read() == LARGE[:6_000_000] + b"end"


def test_a_run_leaves_no_broken_upload_of_its_own_and_aborts_no_other(project, root):
    client = boto3.client("s3")
    for name in ("run/checkpoints/step-000000001-aa/weights.safetensors", "run-2/file", "folder/large"):
        client.create_multipart_upload(Bucket=root.bucket, Key=(root / name).key)
    (root / "folder/small").write(b"")
    (root / "folder").delete()
    root.discard_unfinished(older_than=3600)
    assert len(unfinished(root)) == 2
    run(project.job(rows=(16,), storage=str(root), train__steps=1))
    assert unfinished(root) == ["run-2/file"]


@pytest.mark.parametrize("refusal", [None, 400])
def test_a_folder_is_deleted_in_batches_if_the_store_takes_them(root, proxy, monkeypatch, refusal):
    monkeypatch.setattr("raytrain.storage.s3._DELETES_AT_ONCE", 3)
    for number in range(7):
        (root / f"folder/{number} <&>").write(b"")
    proxy.fails = lambda method, path: method == "POST" and refusal
    (root / "folder").delete()
    assert not root.files() and (proxy.count("POST"), proxy.count("DELETE")) == (3, 7 if refusal else 0)


def test_a_write_that_outlasts_the_lease_never_lands(root, proxy):
    """The first driver is cut off while it writes, and another takes the run before the network is back."""
    with ExitStack() as stack:
        lease = stack.enter_context(Lease(root, expiry=0.2))
        stack.enter_context(lease.guarding_retries())

        def cut_off_until_a_takeover(method, path):
            if path.endswith("status.json") and proxy.count("status.json") == 1:
                taking_over.start()
            return proxy.count("status.json") and not taken.is_set() and "lease/2" not in path

        def take_over():
            (root / "lease/2").create(b"{}")
            time.sleep(0.2)
            taken.set()

        taken, taking_over, proxy.fails = (
            threading.Event(),
            threading.Thread(target=take_over),
            cut_off_until_a_takeover,
        )
        with pytest.raises(InputError, match="Another driver took over"):
            (root / "status.json").write(b"stale")
    assert not (root / "status.json").is_file()


@pytest.mark.parametrize("signals", [1, 2])
def test_a_signal_ends_a_run_that_is_waiting_for_storage(project, root, proxy, monkeypatch, signals):
    """One signal leaves a few seconds for a save, and a second none."""
    monkeypatch.setenv("RAYTRAIN_S3_RETRY_SECONDS", "100000")
    monkeypatch.setattr("raytrain.pipeline.outages.SECONDS_AFTER_A_STOP", 0.05 if signals == 1 else 100000)
    for target in ("raytrain.pipeline.runner.brief_retries", "raytrain.runs.lease.brief_retries"):
        monkeypatch.setattr(target, lambda seconds=0: retries.brief_retries(0))
    callback, retried = Recorder(), []

    def fails(method, path):
        if callback.events and "lease" not in path:
            retried.append(path)
            if len(retried) in (3, 6)[:signals]:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        return bool(callback.events)

    proxy.fails = fails
    with pytest.raises(StorageError if signals == 1 else Stopped, match="There is no checkpoint yet"):
        run(project.job(rows=(16,), storage=str(root)), callback)


def test_one_failure_ends_the_retries_of_the_requests_beside_it(root, proxy, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_S3_RETRY_SECONDS", "100000")
    proxy.fails = lambda method, path: 403 if path.endswith("refused") else 503
    with pytest.raises(StorageError, match=r"refused.*403"):
        retries.in_parallel(lambda name: (root / name).write(b""), ["waiting", "refused"], threads=2)
