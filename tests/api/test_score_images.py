import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import tipray
from tests.support import colour_model
from tests.support.synthetic_data import COLOURS, make_colour_image, write_colour_images
from tipray import Compute, Evidence, TiprayError
from tipray.models.predictor import Predictor
from tipray.readers.fetch import read_image_bytes


def run_plain_loop(paths):
    module = colour_model.build_module().eval()
    with torch.no_grad():
        batch = torch.stack(
            [colour_model.PREPROCESS(Image.open(path).convert("RGB")) for path in paths]
        )
        return module(batch).numpy(), module[:-1](batch).numpy()


def get_scores_by_id(run):
    return dict(zip(*run.ranking(columns=["id", "score"]).to_pydict().values(), strict=True))


def test_outputs_equal_a_plain_loop(colour_pool, colour_spec, tmp_path):
    batch = tipray.infer(colour_pool, colour_spec, out=tmp_path / "outputs").take(np.arange(90))
    logits, features = run_plain_loop(colour_pool / name for name in batch.ids.to_pylist())
    np.testing.assert_allclose(batch.logits, logits, atol=1e-4)
    np.testing.assert_allclose(batch.features, features, atol=2e-3)
    assert pq.read_table(tmp_path / "outputs").num_rows == 90


def test_fit_score_and_evaluate_from_directories(colour_pool, colour_spec, tmp_path):
    write_colour_images(tmp_path / "train", 120, seed=1)
    monitor = tipray.fit(tmp_path / "train", model=colour_spec, out=tmp_path / "monitor")
    run = tipray.score(
        colour_pool, monitor, model=colour_spec, method="deepfpc", out=tmp_path / "run"
    )
    rows = run.ranking().to_pylist()
    assert all(row["class_name"] == COLOURS[row["prediction"]] for row in rows)
    assert all(row["uri"] == str(colour_pool / row["id"]) for row in rows)
    errors = sum(not row["id"].startswith(row["class_name"]) for row in rows)
    assert 0 < run.evaluate(colour_pool).errors == errors
    rescored = tipray.score(tmp_path / "run", monitor, method="deepfpc")
    assert rescored.ranking().equals(run.ranking())
    with pytest.raises(TiprayError, match="different models"):
        tipray.score(
            colour_pool, monitor, model=colour_spec.replace(":load", ":load_with_other_weights")
        )


def test_score_handles_unusual_names_links_and_invalid_files(colour_spec, tmp_path):
    pool = tmp_path / "pool"
    write_colour_images(pool, 12)
    write_colour_images(tmp_path / "elsewhere", 1)
    unusual_names = ["a png.JPEG", "-#%20 [é]?.png", '=1+1,"x".png', "line\nbreak.png"]
    for name in [
        *unusual_names,
        os.fsdecode(b"caf\xe9.png"),
        "._hidden.png",
        ".ipynb_checkpoints/copy.png",
    ]:
        (pool / name).parent.mkdir(exist_ok=True)
        make_colour_image(0, 0).save(pool / name, "PNG")
    for name in (".DS_Store", "notes.txt", "empty.jpg"):
        (pool / name).touch()
    (pool / "cut.png").write_bytes((pool / "red/0000.png").read_bytes()[:200])
    (pool / "linked").symlink_to(tmp_path / "elsewhere")
    (pool / "red" / "loop").symlink_to(pool)
    (pool / "dangling.png").symlink_to(tmp_path / "gone")
    os.mkfifo(pool / "pipe.png")
    run = tipray.score(pool, model=colour_spec, out=pool / "run")
    assert set(get_scores_by_id(run)) >= {*unusual_names, "caf\\xe9.png", "linked/red/0000.png"}
    assert sorted(run.failed()["id"].to_pylist()) == ["cut.png", "dangling.png", "empty.jpg"]
    assert (run.facts.ranked, run.facts.skipped) == (18, 4)
    assert all(
        read_image_bytes(uri).startswith(b"\x89PNG") for uri in run.ranking()["uri"].to_pylist()
    )
    assert tipray.score(pool, model=colour_spec).facts == run.facts


def test_every_container_gives_the_same_scores_as_a_directory(colour_pool, colour_spec, tmp_path):
    expected = get_scores_by_id(tipray.score(colour_pool, model=colour_spec, method="gini"))
    names = sorted(expected)
    images = [{"bytes": (colour_pool / name).read_bytes(), "path": name} for name in names]
    pq.write_table(
        pa.table({"image": images, "label": [0] * 90}), tmp_path / "hub.parquet", row_group_size=25
    )
    pq.write_table(pa.table({"path": names}), colour_pool / "paths.parquet")
    (colour_pool / "list.txt").write_text("\n".join(names))
    (colour_pool / "list.csv").write_text(
        "path,camera,score\n" + "".join(f"{name},007,1\n" for name in names)
    )
    containers = [
        tmp_path / "hub.parquet",
        pa.table({"image": images}),
        colour_pool / "*" / "*.png",
    ]
    for data in [
        *containers,
        *(colour_pool / name for name in ("paths.parquet", "list.txt", "list.csv")),
    ]:
        run = tipray.score(data, model=colour_spec, method="gini")
        assert get_scores_by_id(run) == pytest.approx(expected, abs=1e-5)
        assert "label" not in run.ranking().column_names
    assert run.ranking(1, columns=["camera", "input_score"]).to_pylist() == [
        {"camera": "007", "input_score": 1}
    ]


def test_evidence_comes_from_one_decode(colour_pool, colour_spec, tmp_path):
    evidence = Evidence(feature_dims=4, layers="0,2", views=True, second_opinion=colour_spec)
    batch = tipray.infer(
        colour_pool, colour_spec, out=tmp_path / "out", limit=5, evidence=evidence
    ).sample(9)
    shapes = {name: array.shape[1:] for name, array in batch.evidence.items()}
    assert shapes == {
        "features": (4,),
        "layers/0": (6,),
        "layers/2": (6,),
        "views": (2, 3),
        "second_opinion": (6,),
        "properties": (6,),
        "second_logits": (3,),
    }
    module = colour_model.build_module().eval().requires_grad_(False)
    images = torch.stack(
        [colour_model.PREPROCESS(Image.open(uri)) for uri in batch.table["uri"].to_pylist()]
    )
    np.testing.assert_allclose(batch.layers["0"], module[0](images).mean((2, 3)), atol=2e-3)
    np.testing.assert_allclose(batch.evidence["views"][:, 0], module(images.flip(-1)), atol=1e-2)


def test_score_stops_early_when_most_images_are_invalid(colour_spec, tmp_path):
    write_colour_images(tmp_path / "pool", 3)
    for index in range(2000):
        (tmp_path / "pool" / f"x{index}.jpg").write_text("<html>")
    with pytest.raises(TiprayError, match=r"of the 2\d\d rows .* not an image"):
        tipray.score(tmp_path / "pool", model=colour_spec, out=tmp_path / "run")
    with pytest.raises(TiprayError, match="unfinished"):
        tipray.Run.open(tmp_path / "run")


def test_score_continues_when_one_directory_has_only_invalid_images(colour_pool, colour_spec):
    for copy in range(3):
        shutil.copytree(colour_pool / "red", colour_pool / f"more {copy}")
    (colour_pool / "a").mkdir()
    for index in range(100):
        (colour_pool / "a" / f"{index}.jpg").touch()
    assert tipray.score(colour_pool, model=colour_spec).facts.failed == 100


def test_out_of_memory_halves_the_batch(colour_pool, colour_spec, tmp_path, monkeypatch):
    predict_batch, size_log = Predictor.predict_batch, tmp_path / "sizes"
    parent_pid = os.getpid()

    def predict_with_memory_limit(self, batch):
        if os.getpid() != parent_pid and len(batch[0]) > 5:
            with size_log.open("a") as file:
                print(len(batch[0]), file=file)
            raise torch.OutOfMemoryError
        return predict_batch(self, batch)

    monkeypatch.setattr(Predictor, "predict_batch", predict_with_memory_limit)
    compute = Compute(gpus=0, actors=1, batch_size=16)
    assert tipray.score(colour_pool, model=colour_spec, compute=compute).facts.ranked == 90
    assert size_log.read_text().split() == ["16", "8"]


@pytest.mark.parametrize("function", ["load", "load_with_faults"], ids=["compose", "function"])
def test_image_properties_are_stored(function, colour_spec, tmp_path):
    (pool := tmp_path / "pool").mkdir()
    Image.new("RGB", (30, 20), (51, 51, 51)).save(pool / "0.png")
    Image.new("RGB", (20, 40), (255, 0, 0)).save(pool / "1.png")
    Image.fromarray(np.tile(np.uint8([0, 255]), (18, 9))).save(pool / "2.png")
    spec = colour_spec.replace(":load", f":{function}")
    batch = tipray.infer(pool, spec, out=tmp_path / "outputs").take(np.arange(3))
    expected = [[0.2, 0, 0, 0, 30, 20], [1 / 3, 0, 0, 1, 20, 40], [0.5, 0.5, 2, 0, 18, 18]]
    np.testing.assert_allclose(batch.evidence["properties"], expected, atol=5e-3)


def test_explicit_low_precision_is_not_verified(colour_pool, colour_spec):
    exact, rounded = (
        get_scores_by_id(
            tipray.score(colour_pool, model=colour_spec, method="gini", compute=compute)
        )
        for compute in (None, Compute(precision="bfloat16"))
    )
    assert exact != pytest.approx(rounded, abs=1e-4)
    assert exact == pytest.approx(rounded, abs=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("compute", [Compute(), Compute(address="local", gpus=1, actors=2)])
def test_gpu_scores_match_cpu_scores(compute, colour_pool, colour_spec, tmp_path):
    on_cpu = tipray.score(colour_pool, model=colour_spec, method="gini", compute=Compute(gpus=0))
    on_gpu = tipray.score(
        colour_pool, model=colour_spec, method="gini", compute=compute, out=tmp_path / "run"
    )
    assert get_scores_by_id(on_gpu) == pytest.approx(get_scores_by_id(on_cpu), abs=1e-4)
