import io
import os
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tipray
from tests.support.labelling import run_labelling_loop
from tests.support.s3 import BUCKET
from tests.support.s3_proxy import FAULTS
from tests.support.synthetic_data import (
    make_colour_image,
    make_labelled_logits,
    write_colour_images,
)
from tipray.filesystem import object_stores
from tipray.filesystem.location import Location
from tipray.readers import fetch, webdataset
from tipray.readers.dispatch import open_data
from tipray.readers.listing import list_files
from tipray.store import lock
from tipray.store.manifest import lock_output_directory, write_manifest


def encode_png(index):
    make_colour_image(index % 3, index).save(stream := io.BytesIO(), "png")
    return stream.getvalue()


def assert_same_ranking(run, expected):
    columns = ["id", "prediction", "score"]
    assert run.ranking(columns=columns).to_pylist() == expected.ranking(columns=columns).to_pylist()
    assert run.failed().to_pylist() == expected.failed().to_pylist()


def fail_each_request_once(proxy, fault):
    def choose_fault(request):
        return fault if proxy.requests.count(request) % 2 else None

    proxy.choose_fault = choose_fault


@pytest.fixture
def no_retries(monkeypatch):
    monkeypatch.setattr("tipray.filesystem.s3.MAX_RETRIES", 0)
    monkeypatch.setattr(fetch, "RETRY_DELAYS_SECONDS", ())
    object_stores._open_store.cache_clear()
    yield
    object_stores._open_store.cache_clear()


@pytest.mark.parametrize("fault", [*FAULTS, "429"])
def test_every_operation_retries_a_failed_request(s3, fault):
    directory = Location.parse(s3.create_prefix())
    fail_each_request_once(s3.proxy, fault)
    (directory / "first").write_bytes(b"content" * 100)
    (directory / "first").move_to(directory / "inner" / "second")
    assert (directory / "inner" / "second").read_bytes() == b"content" * 100
    assert directory.list_names() == ["inner"]
    (directory / "inner").remove()
    assert not (directory / "inner" / "second").is_file()
    assert s3.proxy.fault_counts[fault] > 8


def test_paginated_pool_with_failing_requests_matches_local_ranking(s3, tmp_path, colour_spec):
    write_colour_images(tmp_path / "pool", 1050)
    (tmp_path / "pool" / "red" / "50% off #1?.png").write_bytes(encode_png(0))
    (tmp_path / "pool" / "broken.png").write_bytes(b"not an image")
    uri, output_uri = s3.upload(tmp_path / "pool"), s3.create_prefix()
    s3.proxy.failure_rate = 0.1
    tipray.score(uri, model=colour_spec, method="gini", out=output_uri)

    run = tipray.Run.open(output_uri)
    assert (run.facts.ranked, run.failed()["id"].to_pylist()) == (1051, ["broken.png"])
    assert_same_ranking(run, tipray.score(tmp_path / "pool", model=colour_spec, method="gini"))
    assert set(s3.proxy.fault_counts) == set(FAULTS)
    stored_bytes = b"".join(s3.read_objects(output_uri).values())
    assert s3.secret.encode() not in stored_bytes
    assert s3.key.encode() not in stored_bytes


def test_images_are_fetched_concurrently(s3, colour_pool, colour_spec):
    uri = s3.upload(colour_pool)
    s3.proxy.delay = 0.2
    fetches = open_data(uri).shards[0].open()[0]
    assert fetches[0]() == (colour_pool / "blue" / "0002.png").read_bytes()
    tipray.score(uri, model=colour_spec, method="gini")
    assert s3.proxy.peak_concurrency > 30  # the SDK's own limit is 25


@pytest.mark.parametrize("status", ["503", "403"])
def test_outage_stops_run_without_marking_images_failed(
    s3, no_retries, colour_pool, colour_spec, tmp_path, status
):
    uri, options = s3.upload(colour_pool), {"model": colour_spec, "method": "gini"}
    s3.proxy.choose_fault = lambda request: status if "red/0045.png" in request else None
    with pytest.raises(tipray.TiprayError, match=r"cannot read .*red/0045\.png"):
        tipray.score(uri, out=tmp_path / "run", **options)
    s3.proxy.reset()
    run = tipray.score(uri, out=tmp_path / "run", **options)
    assert (run.facts.ranked, run.facts.failed) == (90, 0)


def test_listed_image_is_retried_after_one_404(s3, colour_pool):
    image = open_data(s3.upload(colour_pool)).shards[0].open()[0][0]
    s3.proxy.reset()
    s3.proxy.choose_fault = lambda request: "404" if len(s3.proxy.requests) == 1 else None
    assert image() == (colour_pool / "blue" / "0002.png").read_bytes()


def test_globs_match_local_globs(s3, tmp_path):
    names = ["a/1.png", "a/2.jpg", "a/deep/3.png", "b/10.png", "b/11.png", "top.png", ".x/4.png"]
    for name in [*names, "a/._1.png", "a/notes.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"image")
    uri = s3.upload(tmp_path)
    for pattern in ["", "*.png", "*/*.png", "**/*.png", "a/?.*g", "[ab]", "b/{10..11}.png", "a/**"]:
        local, remote = (
            list_files([Location.parse(f"{root}/{pattern}")]).files["id"].to_pylist()
            for root in (tmp_path, uri)
        )
        assert remote == local, pattern
    assert len(list_files([Location.parse(f"{uri}/b/{{10..11}}.png")]).files) == 2
    for missing, message in [("*.gif", "nothing matches"), ("b/{10..12}.png", "does not exist")]:
        with pytest.raises(tipray.TiprayError, match=message):
            open_data(f"{uri}/{missing}")


def test_tar_parquet_and_manifest_pools_match_local_ranking(s3, tmp_path, colour_spec, monkeypatch):
    monkeypatch.setattr(webdataset, "READ_BLOCK_BYTES", 5000)
    (data := tmp_path / "data").mkdir()
    images = {f"{index:03}.png": encode_png(index) for index in range(40)}
    for name, content in images.items():
        (data / name).write_bytes(content)
    for index, mode in enumerate(["w", "w:gz"]):
        with tarfile.open(data / f"shard-{index}.{['tar', 'tgz'][index]}", mode) as archive:
            for name in list(images)[index::2]:
                archive.add(data / name, name)
    cells = [{"bytes": content, "path": name} for name, content in images.items()]
    pq.write_table(pa.table({"image": cells}), data / "images.parquet", row_group_size=4)
    (data / "list.csv").write_text("\n".join(["path", *images, "absent.png"]))
    uri = s3.upload(data)
    s3.proxy.failure_rate = 0.15
    for name in ("shard-*", "images.parquet", "list.csv"):
        local, remote = (
            tipray.score(f"{root}/{name}", model=colour_spec, method="gini") for root in (data, uri)
        )
        assert_same_ranking(remote, local)
        for row in remote.ranking(3).to_pylist():
            assert fetch.read_image_bytes(row["uri"]) == images[row["id"]]
    assert remote.failed().to_pylist() == [
        {"id": "absent.png", "reason": "the file does not exist"}
    ]


def test_labelling_loop_in_s3_matches_local_results(s3, tmp_path):
    logits, labels = make_labelled_logits(900)
    np.savez_compressed(tmp_path / "train.npz", logits=logits[:600], labels=labels[:600])
    pq.write_table(pa.table({"logits": list(logits[600:])}), tmp_path / "pool.parquet")
    uri = s3.upload(tmp_path)
    s3.proxy.failure_rate = 0.15
    runs = [run_labelling_loop(root, "pool.parquet", labels[600:]) for root in (tmp_path, uri)]
    assert_same_ranking(*runs)
    assert runs[0].estimate() == runs[1].estimate()
    assert not [path for path in s3.read_objects(uri) if "/_work/" in path or "/.lock" in path]


def test_lease_excludes_second_writer_and_expired_holder(s3, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.3)
    directory = Location.parse(s3.create_prefix())
    (directory / ".lock-of-a-killed-command").write_bytes(b"beat")
    with lock_output_directory(directory, "run", False):
        with pytest.raises(tipray.TiprayError, match="is writing"), lock.lock_directory(directory):
            pass
        while lease_names := [name for name in directory.list_names() if name.startswith(".lock")]:
            (directory / lease_names[0]).remove()  # as a process that found the lease expired would
            time.sleep(0.4)
        with pytest.raises(tipray.TiprayError, match="took over"):
            write_manifest(directory, "run", {})


def test_invalid_key_or_bucket_raises_tipray_error(s3, monkeypatch, no_retries):
    with pytest.raises(tipray.TiprayError, match="does not exist"):
        open_data("s3://no-such-bucket/pool")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(tipray.TiprayError, match="cannot read s3://") as raised:
        open_data(s3.create_prefix())
    assert "hunter2" not in str(raised.value)


def test_manifest_paths_inherit_its_endpoint(s3, tmp_path):
    uri = s3.create_prefix()
    (tmp_path / "one.png").write_bytes(encode_png(0))
    (tmp_path / "list.csv").write_text(f"path\n{uri}/one.png\n")
    options = f"?endpoint_override=127.0.0.1:{s3.proxy.port}&scheme=http"
    pool = open_data(f"{s3.upload(tmp_path, uri)}/list.csv{options}")
    assert pool.listing["uri"].to_pylist() == [f"{uri}/one.png{options}"]
    assert pool.shards[0].open()[0][0]() == encode_png(0)


def test_third_party_endpoint_requests_no_role_credentials(s3, monkeypatch, no_retries):
    role_requests = []

    class RoleService(BaseHTTPRequestHandler):
        def do_GET(self):
            role_requests.append(self.path)
            self.send_error(403)

    with HTTPServer(("127.0.0.1", 0), RoleService) as service:
        threading.Thread(target=service.serve_forever, args=(0.01,), daemon=True).start()
        role = f"http://127.0.0.1:{service.server_port}/role"
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", role)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.delenv(name)
        for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
            monkeypatch.setenv(name, os.devnull)
        with pytest.raises(tipray.TiprayError):
            Location.parse(f"s3://{BUCKET}/anything").read_bytes()
        service.shutdown()
    assert s3.proxy.requests
    assert not role_requests
    assert os.environ["AWS_CONTAINER_CREDENTIALS_FULL_URI"] == role
