"""URI parsing without a server. The clients are stubs that record their arguments."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import fs

from tipray import TiprayError
from tipray.filesystem import object_stores
from tipray.filesystem.location import Location
from tipray.filesystem.store import RemoteStore


@pytest.fixture
def client_calls(monkeypatch):
    calls = []

    def create_client(**options):
        calls.append(options | {"metadata_off": os.environ.get("AWS_EC2_METADATA_DISABLED")})

    monkeypatch.setattr(fs, "S3FileSystem", create_client)
    monkeypatch.setattr(fs, "resolve_s3_region", lambda bucket: "asked-amazon")
    for name in ("EC2_METADATA_DISABLED", "ENDPOINT_URL", "ENDPOINT_URL_S3", "REGION"):
        monkeypatch.setenv(f"AWS_{name}", "")  # so that whatever tipray sets is undone
        monkeypatch.delenv(f"AWS_{name}")
    object_stores._open_store.cache_clear()
    yield calls
    object_stores._open_store.cache_clear()


@pytest.mark.parametrize("source", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "the URI"])
def test_third_party_endpoint_disables_aws_lookups(client_calls, monkeypatch, source):
    if source != "the URI":
        monkeypatch.setenv(source, "store.example:9000")
    query = "?endpoint_override=store.example:9000" * (source == "the URI")
    assert Location.parse(f"s3://bucket/pool{query}").filesystem_and_path[1] == "bucket/pool"
    assert client_calls[0]["endpoint_override"] == "store.example:9000"
    assert client_calls[0]["metadata_off"] == "true"
    assert client_calls[0]["region"] != "asked-amazon"


def test_aws_keeps_region_lookup_and_instance_roles(client_calls):
    assert Location.parse("s3://bucket/pool").filesystem_and_path[1] == "bucket/pool"
    assert (client_calls[0]["region"], client_calls[0]["metadata_off"]) == ("asked-amazon", None)


def test_unknown_option_is_rejected(client_calls):
    with pytest.raises(TiprayError, match=r"got endpoint$"):
        Location.parse("s3://bucket/pool?endpoint=store.example").is_file()


@pytest.mark.parametrize(
    "uri",
    [
        "s3://AKIA:hunter2@bucket/pool",
        "s3://AKIA:hunter2/with/slashes@bucket/pool",
        "s3://AKIA:12/hunter2@bucket/pool",
        "s3://bucket/pool?secret_key=hunter2",
        "s3://bucket/pool?endpoint_override=me:hunter2@store.example",
        "abfs://:hunter2@account.blob.core.windows.net/pool",
        "abfs://account.blob.core.windows.net/pool?sv=1&sig=hunter2",
        "https://store.example/pool.npz?X-Amz-Signature=hunter2",
    ],
)
def test_secret_in_uri_is_rejected_and_not_quoted(uri):
    with pytest.raises(TiprayError, match="password") as raised:
        Location.parse(uri)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "uri", ["gs://anonymous@bucket/a", "hdfs://host:8020/icon@2x.png", "s3://bucket/12:00@noon.png"]
)
def test_other_colons_and_at_signs_are_accepted(uri):
    assert str(Location.parse(uri)) == uri


@given(st.text("ab/%?#&=:@ \n*é", min_size=1), st.sampled_from(["", "region=eu-west-1"]))
def test_any_key_round_trips_through_uri(key, query):
    location = Location(f"bucket/{key}.png", "s3", query)
    assert Location.parse(str(location)) == location


@pytest.mark.parametrize("key", ["a&key=1.png", "token=1/a.png", "a://b:c@d.png"])
def test_object_key_that_resembles_secret_is_accepted(key):
    location = Location(f"bucket/{key}", "s3")
    assert Location.parse(str(location)) == location


@pytest.mark.parametrize(
    ("uri", "path"),
    [
        ("abfs://images@birds.dfs.core.windows.net/a/b", "images/a/b"),
        ("abfss://images@birds.blob.core.windows.net", "images"),
        ("abfs://birds.blob.core.windows.net/images/a/b", "images/a/b"),
        ("abfs://birds@images/a/b", "images/a/b"),
        ("abfs://images/a/b", "images/a/b"),
    ],
)
def test_every_azure_uri_form_names_the_same_account(monkeypatch, uri, path):
    monkeypatch.setattr(fs, "AzureFileSystem", lambda name, **options: (name, options))
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING", raising=False)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "birds")
    monkeypatch.setenv("AZURE_STORAGE_KEY", "c3R1Yg==")
    (name, options), actual_path = Location.parse(uri).filesystem_and_path
    assert (name, actual_path) == ("birds", path)
    assert options["blob_storage_authority"] == ".blob.core.windows.net"
    assert options["dfs_storage_authority"] == ".dfs.core.windows.net"
    assert (options["account_key"], options["blob_storage_scheme"]) == ("c3R1Yg==", "https")


@pytest.mark.parametrize(
    ("uri", "is_anonymous"),
    [
        ("gs://bucket/a", False),
        ("gs://bucket/a?endpoint_override=private.googleapis.com", False),
        ("gs://anonymous@bucket/a", True),
        ("gs://bucket/a?endpoint_override=store.example", True),
    ],
)
def test_gcs_uses_default_credentials_only_with_google(
    client_calls, monkeypatch, uri, is_anonymous
):
    monkeypatch.setattr(fs, "GcsFileSystem", dict)
    monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    options, path = Location.parse(uri).filesystem_and_path
    assert (options["anonymous"], options["scheme"], path) == (is_anonymous, "https", "bucket/a")


def test_other_file_systems_write_through_a_hidden_file(monkeypatch):
    directory = Location.parse("mock://host/run")
    (directory / "file").write_bytes(b"previous")

    def write_partially(store, path, content):
        with store.filesystem.open_output_stream(path) as stream:
            stream.write(content[:2])
        raise OSError("connection lost")

    monkeypatch.setattr(RemoteStore, "_write_stream", write_partially)
    with pytest.raises(TiprayError, match="connection lost"):
        (directory / "file").write_bytes(b"replacement")
    (directory / "file").move_to(directory / "inner" / "file")
    assert (directory / "inner" / "file").read_bytes() == b"previous"
