"""gs:// and az://, against the servers of `tests.rigs.clouds`."""

import os
import pickle
from unittest import mock

import boto3
import pytest
from obstore.store import AzureStore

import raytrain
from raytrain import InputError, Stopped, StorageError
from raytrain.cluster.blob_access import access_to
from raytrain.cluster.probes.actor import Probe
from raytrain.cluster.probes.reports import NodeReport, ProbeFailure, StorageReport
from raytrain.cluster.worker_env import WorkerEnv
from raytrain.commands.diagnosis import judge_storage
from raytrain.data.io.sources import find_sources
from raytrain.runs.lease import Lease
from raytrain.serving.reloader import ModelReloader
from raytrain.storage import locate, retries, store_of
from tests.cluster.test_s3_access import behind_tls
from tests.rigs import corpora
from tests.rigs.clouds import container_signature, running_azurite, running_gcs, service_account
from tests.rigs.project import changed, folder_of, losses, run, stopping_when, weights
from tests.rigs.servers import failing_proxy
from tests.rigs.sweeps import sweep_of, tune
from tests.runs import test_lease
from tests.storage import test_locations
from tests.storage.test_s3 import LARGE, Proxy

only_azure = pytest.mark.parametrize("server", ["az"], indirect=True)
only_google = pytest.mark.parametrize("server", ["gs"], indirect=True)


@pytest.fixture(scope="module")
def _azurite(tmp_path_factory):
    with running_azurite(tmp_path_factory.mktemp("azurite")) as cloud:
        yield cloud


@pytest.fixture(scope="module")
def _gcs(s3_server):
    with running_gcs(s3_server) as cloud:
        yield cloud


@pytest.fixture(params=["az", "gs"])
def server(request):
    return request.getfixturevalue("_azurite" if request.param == "az" else "_gcs")


@pytest.fixture
def root(server, monkeypatch):
    """An empty prefix. The user's own credentials are out of reach."""
    monkeypatch.setattr("raytrain.cluster.blob_access._GCLOUD_LOGIN", os.devnull)
    others = {name: value for name, value in os.environ.items() if not name.startswith(("AZURE_", "GOOGLE_"))}
    with mock.patch.dict(os.environ, others | server.environment | server.metadata_addresses, clear=True):
        yield locate(server.new_prefix())


@pytest.fixture
def proxy(server, root, monkeypatch):
    monkeypatch.setattr(retries, "_LONGEST_PAUSE_SECONDS", 0.01)
    with failing_proxy(server.port, proxy := Proxy()) as url, mock.patch.dict(os.environ, server.behind(url)):
        yield proxy


@pytest.mark.parametrize(
    "check",
    [
        test_locations.test_files_and_folders,
        test_locations.test_a_fetched_copy_is_never_stale,
        test_locations.test_data_by_glob,
        test_locations.test_one_of_many_creates_a_file,
        test_locations.test_a_failed_build_leaves_nothing_and_a_good_one_is_reused,
        test_locations.test_writing_from_an_offset,
        test_lease.test_a_second_live_driver_is_refused_until_the_first_lets_go,
        test_lease.test_of_several_drivers_at_once_one_wins,
    ],
)
def test_what_holds_for_a_disk_and_s3(root, check):
    check(root)


def test_an_exact_run_that_is_stopped_and_resumed_ends_with_the_same_bytes(project, root, monkeypatch):
    local = project.job(train__exact=True)
    for file in [*project.folder.glob("*.jsonl"), *project.models["bert"].iterdir()]:
        (root / file.parent.name / file.name).upload(file)
    job = changed(local, storage=f"{root}/runs", data__root=f"{root}/{project.folder.name}", model=f"{root}/bert")
    with pytest.raises(Stopped, match="The last checkpoint is at step 5;"):
        run(job, launcher=stopping_when(lambda status: status.step >= 4))
    with Lease(root / "runs" / job.path, expiry=1), pytest.raises(InputError, match="is being run by"):
        run(job)
    monkeypatch.setenv("RAYTRAIN_CACHE", str(project.folder / "another-machine"))
    result = run(job)
    assert result.metrics == run(local).metrics and weights(job) == weights(local) and losses(job) == losses(local)
    assert raytrain.status(result.folder).state == "finished"
    texts = [row["text"] for row in corpora.classification(3)]
    assert raytrain.load(result.folder).predict(texts) == raytrain.load(folder_of(local)).predict(texts)
    served = [
        ModelReloader(str(folder), project.folder / f"shelf{n}")
        for n, folder in enumerate([result.folder, folder_of(local)])
    ]
    assert served[0].version.hash == served[1].version.hash


def test_a_corpus_is_read_by_range(project, root):
    corpus = project.write("corpus.txt", "\n".join(row["text"] for row in corpora.classification(80)))
    job = project.job("mlm", (), data__train=str(corpus), train__exact=True, train__steps=2)
    (root / "corpus.txt").upload(corpus)
    remote = changed(job, storage=f"{root}/runs", data__train=f"{root}/corpus.txt")
    run(job), run(remote)
    assert weights(job) == weights(remote)


@only_azure
def test_a_sweep(project, root):
    space = {"train.lr": {"grid": [1e-6, 1e-2]}}
    sweep = sweep_of(project, project.job(rows=(16, 8), train__steps=1), space=space, storage=str(root))
    result = tune(sweep)
    assert (
        len(result.trials) == 2 and result.best.model.startswith(str(root)) and raytrain.load(result.best.model).labels
    )


def test_names_are_kept_as_they_are_and_a_file_has_one_version(root):
    names = ["100%.txt", "a%41.txt", "b #1 [é]?+.txt", "empty"]
    for name in names:
        (root / name).write(b"" if name == "empty" else name.encode())
    assert root.versions() == {name: (root / name).version() for name in names}
    assert [(root.fetch() / name).read_text() for name in names] == [*names[:3], ""]


def test_the_marks_of_folders_are_not_files(root, server, s3_server):
    for name in ("data", "data/2024", "data/none"):
        if server.scheme == "az":
            client = AzureStore(root.bucket, client_options={"allow_http": True})
            client.put((root / name).key, b"", attributes={"hdi_isfolder": "true"})
        else:
            with mock.patch.dict(os.environ, s3_server.environment):
                boto3.Session().client("s3").put_object(Bucket=root.bucket, Key=f"{(root / name).key}/")
    (root / "data/2024/a.csv").write(b"text")
    assert [source.name for source in find_sources([f"{root}/data"])] == [f"{root}/data/2024/a.csv"]
    assert ((root / "data").fetch() / "2024/a.csv").read_bytes() == b"text"


def test_large_content_goes_in_parts_and_only_a_failed_part_goes_again(root, proxy, server):
    part = "comp=block&" if server.scheme == "az" else "partNumber"
    proxy.next(503, when=part)
    (root / "file").write(LARGE)
    assert proxy.count(part) == 3 and (root / "file").fetch().read_bytes() == LARGE


@pytest.mark.parametrize("fault", ["lost", 500, 429])
def test_every_request_is_retried(root, proxy, fault):
    file = root / "folder/file"
    for method, send, expected in [
        ("PUT", lambda: file.create(b"content"), True),
        ("PUT", lambda: file.create(b"another's"), False),
        ("GET", file.read, b"content"),
        ("GET", lambda: file.read_part(1, 3), b"on"),
        ("GET", lambda: file.fetch().read_bytes(), b"content"),
        ("GET", root.files, ["folder/file"]),
        ("HEAD", file.is_file, True),
        ("POST" if store_of(root).scheme == "az" else "DELETE", file.delete, None),
    ]:
        left = proxy.next(fault, fault, when=method)
        assert send() == expected and not left
    assert not root.files()


@only_google
def test_an_answer_that_breaks_off_is_never_taken_for_the_file(root, proxy):
    (file := root / "file").write(content := os.urandom(5000))
    for read in (file.read, lambda: file.fetch().read_bytes()):
        left = proxy.next("cut", "cut", when="GET")
        assert read() == content and not left


def test_another_conflict_does_not_mean_that_the_file_exists(root, proxy):
    proxy.next(409, when="PUT")
    with pytest.raises(StorageError, match="answered 409"):
        (root / "file").create(b"mine")


@only_azure
def test_a_folder_is_not_removed_before_its_copy_is_whole(root, monkeypatch):
    (root / "draft/file").write(b"whole")
    monkeypatch.setattr(AzureStore, "copy", lambda client, _, target: client.put(target, b""))  # it stays pending
    monkeypatch.setenv("RAYTRAIN_AZ_RETRY_SECONDS", "0.1")
    with pytest.raises(StorageError, match="is not finished"):
        (root / "draft").move_to(root / "model")
    assert (root / "draft/file").read() == b"whole"


def test_an_outage_has_a_deadline_of_its_own(root, proxy, server, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "100000")
    monkeypatch.setenv(f"RAYTRAIN_{server.scheme.upper()}_RETRY_SECONDS", "0")
    proxy.fails = lambda *_: True
    with pytest.raises(StorageError, match=f"Cannot read {root}/file: .* answered 503"):
        (root / "file").read()
    assert len(proxy.requests) == 1


def test_wrong_keys_and_buckets_are_named_at_once(root, proxy, server):
    with pytest.raises(StorageError, match=r"no-such-bucket/file: .*404 \((NoSuchBucket|ContainerNotFound)\)"):
        locate(f"{server.scheme}://no-such-bucket/file").read()
    os.environ.update(server.wrong_credentials)
    with pytest.raises(StorageError, match=f"Cannot write {root}/file: .*Check the credentials"):
        (root / "file").write(b"")
    assert len(proxy.requests) == 2


def test_a_server_that_never_answered_or_is_not_trusted_is_given_up_early(root, server, monkeypatch, tmp_path):
    monkeypatch.setenv(store_of(root).retry_seconds, "100000")
    with behind_tls(server.port, tmp_path) as (url, _, _):
        os.environ.update(server.behind(url))
        with pytest.raises(StorageError, match=f"certificate of {url} is not trusted"):
            (root / "file").read()
    monkeypatch.setattr("raytrain.storage.blob_client.NEVER_REACHED_SECONDS", 0.1)
    with pytest.raises(StorageError, match=f"could not connect to {url}"):
        (root / "file").read()


def test_settings_that_cannot_work_are_named(root, server):
    token = store_of(root).temporary[0]
    for settings, said in [
        (server.behind(f"localhost:{server.port}"), f"{server.endpoint_variable} must start with https://"),
        ({token: "pasted\n"}, f"{token} holds a line break"),
    ]:
        with mock.patch.dict(os.environ, settings), pytest.raises(StorageError, match=said):
            (root / "file").read()
    with pytest.raises(StorageError, match="names no bucket"):
        locate(f"{server.scheme}:///runs").files()
    if os.environ.pop("AZURE_STORAGE_ACCOUNT_NAME", None):
        with pytest.raises(StorageError, match="set AZURE_STORAGE_ACCOUNT_NAME"):
            root.files()


@only_azure
def test_a_shared_access_signature_works_and_stays_out_of_errors(root, proxy):
    os.environ["AZURE_STORAGE_SAS_TOKEN"] = container_signature(os.environ.pop("AZURE_STORAGE_ACCOUNT_KEY"))
    os.environ["RAYTRAIN_AZ_RETRY_SECONDS"] = "0"
    test_locations.test_files_and_folders(root)
    for fault in (403, "lost"):
        proxy.fails = lambda *_, fault=fault: fault
        for send in (root.files, (root / "ab").read, lambda: (root / "ab").write(b"")):
            with pytest.raises(StorageError) as raised:
                send()
            assert "sig=" not in f"{raised.value} {raised.value.__cause__}"


def as_a_bare_node(server, **own):
    """This process plays the driver outside the block, and in it a node that has only the variables `own`."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("AZURE_", "GOOGLE_"))}
    return mock.patch.dict(os.environ, kept | server.metadata_addresses | own, clear=True)


def test_a_node_takes_the_drivers_credentials_only_if_it_has_none(root, server):
    (marker := root / "marker").write(b"")
    worker_env = WorkerEnv.capture(str(marker), False, marker)
    assert [access.store for access in worker_env.stores] == [store_of(root)]
    assert not any(secret in repr(worker_env) for secret in server.credentials.values())
    with as_a_bare_node(server):
        pickle.loads(pickle.dumps(worker_env)).apply()
        (root / "lent").write(b"")
    with mock.patch.dict(os.environ, server.wrong_credentials):
        worker_env = WorkerEnv.capture(str(marker), False, marker)
    with as_a_bare_node(server, **server.credentials):
        worker_env.apply()
        (root / "own").write(b"")
    assert root.files() == ["lent", "marker", "own"]


@only_google
@pytest.mark.parametrize("variable", ["GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT"])
def test_a_service_accounts_key_is_needed_on_the_driver_alone(root, server, tmp_path, variable):
    (file := tmp_path / "key.json").write_text(service_account(os.environ.pop("GOOGLE_BEARER_TOKEN")))
    os.environ[variable] = str(file)
    (root / "file").write(b"the driver's")
    access = access_to(store_of(root))
    file.unlink()
    with as_a_bare_node(server, **{variable: str(file)}):  # as `ray job submit` gives a job's variables to every node
        assert access.apply() and not access.expires and (root / "file").read() == b"the driver's"


@only_google
def test_a_persons_login_is_not_lent(root, tmp_path):
    (file := tmp_path / "login.json").write_text('{"type": "authorized_user", "refresh_token": "secret"}')
    os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = str(file)
    del os.environ["GOOGLE_BEARER_TOKEN"]
    assert not access_to(store_of(root)).credentials


@only_azure
def test_a_node_that_names_an_identity_keeps_it(root, server):
    access = access_to(store_of(root))
    with as_a_bare_node(server, AZURE_CLIENT_ID="its-own"):
        assert not access.apply() and "AZURE_STORAGE_ACCOUNT_KEY" not in os.environ


def test_each_store_that_a_job_names_is_reached_and_no_other():
    def kinds(text):
        return [type(access).__name__ for access in WorkerEnv.capture(text, own_task=False).stores]

    assert kinds('{"storage": "gs://b/runs", "train": "s3://b/corpus"}') == ["S3Access", "BlobAccess"]
    assert kinds("/runs https://example.invalid/corpus hf://owner/corpus/train") == []


def test_the_doctor_tries_the_store_and_names_its_variables(root, server):
    (root / "seen").write(b""), (root / "taken").write(b"")
    parcel = pickle.dumps((root, access_to(store_of(root))))
    with as_a_bare_node(server):
        found = StorageReport(**Probe().storage(parcel))
    assert found == StorageReport(shared=True, lent_keys=True, lent_keys_expire=server.scheme == "gs")

    def said(report):
        return repr(judge_storage(str(root), StorageReport(shared=True), [NodeReport("a", {}, {}, storage=report)]))

    for report in (ProbeFailure("could not connect to it."), StorageReport(shared=False)):
        assert server.endpoint_variable in said(report)
    assert store_of(root).key in said(ProbeFailure("it answered 403.")) and "AWS" not in said(
        ProbeFailure("it answered 403.")
    )
