import dataclasses
import json

import numpy as np
import pytest

import tipray
from tests.support.synthetic_data import make_labelled_logits, make_labelled_outputs
from tipray import TiprayError
from tipray.store import outputs, run_manifest, schema

LOGITS, LABELS = make_labelled_logits(1000, seed=5)
SCHEMAS = {
    value
    for module in (schema, outputs, run_manifest)
    for value in vars(module).values()
    if isinstance(value, schema.Schema)
}


@pytest.fixture(scope="module")
def monitor():
    return tipray.fit(make_labelled_outputs(200), correct_clusters=2, error_clusters=1)


def test_finished_run_is_replaced_only_by_a_successful_overwrite(monitor, tmp_path):
    out = tmp_path / "run"
    first = tipray.score(tipray.Outputs(LOGITS), monitor, method="gini", out=out).ranking()
    with pytest.raises(TiprayError, match="overwrite=True"):
        tipray.score(tipray.Outputs(LOGITS), out=out)
    np.save(tmp_path / "bad.npy", LOGITS * np.nan)
    with pytest.raises(TiprayError, match="stopped"):
        tipray.score(tmp_path / "bad.npy", out=out, overwrite=True)
    assert tipray.Run.open(out).ranking().equals(first)
    tipray.score(out, monitor, method="deepfpc", out=out, overwrite=True)
    reopened = tipray.Run.open(out)
    assert "verdict" in reopened.ranking(1).column_names
    assert reopened.monitor.fingerprint == monitor.fingerprint
    np.testing.assert_array_equal(reopened.pool.take(np.array([9, 2])).logits, LOGITS[[9, 2]])


def test_directory_with_other_files_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(TiprayError, match="not a tipray run"):
        tipray.score(tipray.Outputs(LOGITS), out=tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_run_detects_changed_source_file(tmp_path):
    np.save(tmp_path / "pool.npy", LOGITS)
    tipray.score(tmp_path / "pool.npy", out=tmp_path / "run", limit=10)
    assert tipray.Run.open(tmp_path / "run").pool.row_count == 10
    np.save(tmp_path / "pool.npy", LOGITS[1:])
    with pytest.raises(TiprayError, match="has changed"):
        tipray.Run.open(tmp_path / "run").pool.take(np.array([0]))


def test_newer_format_version_is_refused(tmp_path):
    tipray.score(tipray.Outputs(LOGITS), out=tmp_path)
    manifest = tmp_path / "_tipray.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(TiprayError, match="upgrade tipray"):
        tipray.Run.open(tmp_path)


def test_every_schema_stores_every_field_of_its_type():
    for stored in SCHEMAS:
        expected = {field.name for field in dataclasses.fields(stored.value_type)}
        assert {key.attribute for key in stored.keys} == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.pop("origin"), "key 'origin' is missing"),
        (lambda manifest: manifest.pop("format"), "key 'format' is missing"),
        (lambda manifest: manifest["data"].pop("rows"), "key 'data.rows' is missing"),
        (lambda manifest: manifest.update(ranked="many"), "key 'ranked'.* integer, got 'many'"),
        (lambda manifest: manifest["origin"].update(classes=["a"]), "1 class names for 4"),
    ],
)
def test_malformed_manifest_error_names_the_file_and_key(edit, message, tmp_path):
    tipray.score(tipray.Outputs(LOGITS), method="gini", out=tmp_path)
    manifest = json.loads((tmp_path / "_tipray.json").read_text())
    edit(manifest)
    (tmp_path / "_tipray.json").write_text(json.dumps(manifest))
    with pytest.raises(TiprayError, match=f"_tipray.json is damaged: .*{message}"):
        tipray.Run.open(tmp_path)


@pytest.mark.parametrize("text", ["", "[]", "null", '{"kind": "run", "for'])
def test_manifest_that_is_not_a_json_object_is_refused(text, tmp_path):
    (tmp_path / "_tipray.json").write_text(text)
    with pytest.raises(TiprayError, match=r"_tipray\.json"):
        tipray.Run.open(tmp_path)
