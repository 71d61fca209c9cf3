"""abfs:// and gs:// against emulators."""

import os
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import tipray
from tests.support.emulators import (
    ACCOUNT_NAME,
    AZURITE_SKIP_REASON,
    AzureEmulator,
    GcsEmulator,
    is_azurite_installed,
)
from tests.support.labelling import run_labelling_loop
from tests.support.s3 import BUCKET
from tests.support.synthetic_data import make_labelled_logits, write_colour_images
from tipray.filesystem import azure
from tipray.filesystem.location import Location


@pytest.fixture(scope="module")
def azure_emulator():
    if not is_azurite_installed():
        pytest.skip(AZURITE_SKIP_REASON)
    with AzureEmulator() as emulator:
        yield emulator


@pytest.fixture(scope="module")
def gcs_emulator():
    with GcsEmulator() as emulator:
        yield emulator


@pytest.fixture(params=["azure", "gcs"])
def store(request, monkeypatch):
    emulator = request.getfixturevalue(f"{request.param}_emulator")
    for name in azure.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, value in emulator.environment.items():
        monkeypatch.setenv(name, value)
    emulator.proxy.reset()
    return emulator


only_azure = pytest.mark.parametrize("store", ["azure"], indirect=True)


def upload_directory(directory, uri):
    for path in filter(os.path.isfile, directory.rglob("*")):
        (Location.parse(uri) / str(path.relative_to(directory))).write_bytes(path.read_bytes())
    return uri


def get_ranking(run):
    return run.ranking(columns=["id", "prediction", "score"]).to_pylist()


def test_write_list_move_and_remove(store):
    directory = Location.parse(store.create_prefix())
    assert (directory.list_names(), directory.is_directory()) == ([], False)
    with pytest.raises(FileNotFoundError):
        (directory / "first").read_bytes()
    for content in (b"replaced", b"", b"content" * 100):
        (directory / "first").write_bytes(content)
        assert (directory / "first").read_bytes() == content
    target = directory / "inner" / "50% off #1?é"
    (directory / "first").move_to(target)
    assert target.read_bytes() == b"content" * 100
    assert (directory.list_names(), target.parent.list_names()) == (["inner"], [target.name])
    for name in ("inner-2/file", "inner.csv"):  # these sort before "inner/"
        (directory / name).write_bytes(b"sibling")
    assert (target.parent.is_directory(), target.parent.is_file()) == (True, False)
    for _ in range(2):
        target.parent.remove()
    assert (target.is_file(), target.parent.is_directory()) == (False, False)
    assert directory.list_names() == ["inner-2", "inner.csv"]


@pytest.mark.parametrize("previous_content", [None, b"previous"])
def test_file_is_committed_or_absent_after_every_request(store, previous_content):
    """The proxy rejects every request from the Nth on, which is what a killed writer sends."""
    content = b"content" * 100
    for request_count in range(20):
        location = Location.parse(store.create_proxied_prefix()) / "part.parquet"
        if previous_content:
            location.write_bytes(previous_content)
        store.proxy.reset()
        store.proxy.choose_fault = lambda _, limit=request_count: (
            "403" if len(store.proxy.requests) > limit else None
        )
        try:
            location.write_bytes(content)
            break
        except tipray.TiprayError:
            store.proxy.reset()
            stored_content = location.read_bytes() if location.is_file() else None
            assert stored_content in (previous_content, content)
    store.proxy.reset()
    assert request_count > 0
    assert location.read_bytes() == content


def test_images_and_run_in_store_match_local_ranking(store, tmp_path, colour_spec):
    write_colour_images(tmp_path / "pool", 12)
    (tmp_path / "pool" / "broken.png").write_bytes(b"not an image")
    uri, output_uri = (
        upload_directory(tmp_path / "pool", store.create_prefix()),
        store.create_prefix(),
    )
    options = {"model": colour_spec, "method": "gini"}
    tipray.score(uri, out=output_uri, **options)
    run = tipray.Run.open(output_uri)
    assert get_ranking(run) == get_ranking(tipray.score(tmp_path / "pool", **options))
    assert run.failed()["id"].to_pylist() == ["broken.png"]
    assert tipray.score(f"{uri}/*/*.png", **options).facts.ranked == 12


def test_labelling_loop_in_store_matches_local_results(store, tmp_path):
    logits, labels = make_labelled_logits(900)
    np.savez(tmp_path / "train.npz", logits=logits[:600], labels=labels[:600])
    np.savez(tmp_path / "pool.npz", logits=logits[600:])
    roots = (upload_directory(tmp_path, store.create_prefix()), tmp_path)
    runs = [run_labelling_loop(root, "pool.npz", labels[600:]) for root in roots]
    assert get_ranking(runs[0]) == get_ranking(runs[1])
    assert runs[0].estimate() == runs[1].estimate()


@only_azure
def test_azure_host_in_uri_with_key_variable(store, monkeypatch):
    Location.parse(f"abfs://{BUCKET}/by-host/file").write_bytes(b"content")
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("AZURE_STORAGE_KEY", store.secret)
    host = f"{ACCOUNT_NAME}@127.0.0.1:{store.proxy.port}"
    directory = Location.parse(f"abfs://{host}/{BUCKET}/by-host?enable_tls=false")
    (directory / "file").move_to(directory / "moved")
    assert (directory.list_names(), (directory / "moved").read_bytes()) == (["moved"], b"content")


@only_azure
def test_azure_sas_token_reads_and_writes(store, monkeypatch):
    from azure.storage.blob import generate_account_sas

    expiry = datetime.now(UTC) + timedelta(hours=1)
    token = generate_account_sas(ACCOUNT_NAME, store.secret, "sco", "rwdlac", expiry)
    connection = f"BlobEndpoint={store.url};SharedAccessSignature={token}"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    location = Location.parse(store.create_prefix()) / "file"
    location.write_bytes(b"content")
    assert location.read_bytes() == b"content"


@only_azure
def test_azure_sends_no_token_to_host_that_only_a_uri_names(store, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sv=1&sig=hunter2")
    host = f"{ACCOUNT_NAME}@127.0.0.1:{store.proxy.port}"
    location = Location.parse(f"abfs://{host}/{BUCKET}/file?enable_tls=false")
    with pytest.raises(tipray.TiprayError, match="cannot write abfs://"):
        location.write_bytes(b"content")
    with pytest.raises(tipray.TiprayError, match="cannot read abfs://"):
        location.read_bytes()
    assert store.proxy.requests
    assert "hunter2" not in str(store.proxy.requests)
