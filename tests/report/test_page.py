import base64
import io
import json
import os
import re
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

import tipray
from tipray.accuracy.estimation import Estimator
from tipray.analysis import pool_analysis, pool_sample
from tipray.analysis.pool_analysis import PoolAnalysis
from tipray.cli import application
from tipray.report import figures, page


def get_section_text(report, section):
    content = re.search(f'(?s)<section id="{section}".*?>(.*?)</section>', report.html)[1]
    return " ".join(re.sub("<.*?>", " ", content).split())


def add_true_labels(case, ids):
    case.run.add_labels(ids, [case.truth[row_id] for row_id in ids])


def test_suspects_are_top_ranked_rows_with_matching_images(case, read_page_data):
    cards = read_page_data(case.run.report(suspects=20))["galleries"]["suspects"]
    head = case.run.ranking(20).to_pylist()
    logits = case.run.pool.take(np.array([row["row"] for row in head])).logits
    for card, row, values in zip(cards, head, logits, strict=True):
        assert (card["id"], card["prediction"]) == (row["id"], row["prediction"])
        assert card["other"] == np.argsort(values)[-2]
        assert card["details"] == [["site", "north"]]
        image = Image.open(io.BytesIO(base64.b64decode(card["image"].partition(",")[2])))
        assert image.getpixel((0, 0)) == (row["row"], 0, 0)


def test_a_sample_shows_no_prediction_anywhere_in_the_page(case, read_page_data):
    drawn = case.run.select(60, goal="accuracy").tolist()
    galleries = read_page_data(case.run.report())["galleries"]
    assert [card["id"] for card in galleries["sample"]] == drawn
    assert {key for card in galleries["sample"] for key in card} - {"cell"} == {
        "id",
        "key",
        "image",
        "link",
    }
    assert not {card["id"] for card in galleries["examples"]} & set(drawn)
    assert {card["id"] for card in galleries["suspects"]} == set(case.truth) - set(drawn)


def test_the_estimate_is_a_guess_until_a_sample_is_labelled(case, read_page_data):
    assert "a guess, with no interval" in get_section_text(case.run.report(), "accuracy")
    add_true_labels(case, drawn := case.run.select(60, goal="accuracy"))
    report, estimate = case.run.report(), case.run.estimate()
    assert f"{estimate.accuracy:.1%} 95% interval {estimate.range_text}" in get_section_text(
        report, "accuracy"
    )
    predictions = dict(
        zip(*case.run.ranking(columns=["id", "prediction"]).to_pydict().values(), strict=True)
    )
    expected_errors = {
        row_id: case.truth[row_id] for row_id in drawn if case.truth[row_id] != predictions[row_id]
    }
    assert {
        card["id"]: card["label"] for card in read_page_data(report)["galleries"]["found"]
    } == expected_errors


def test_a_census_gives_exact_precisions_and_confusions():
    logits = np.eye(3)[[0, 0, 0, 0, 1, 1]] * 4 + np.linspace(0, 0.1, 6)[:, None]
    run = tipray.score(tipray.Outputs(logits, classes=["ant", "bee", "cow"]))
    run.add_labels(range(6), ["ant", "cow", "cow", "none", "bee", "bee"])
    report = run.report()
    assert report.path is None
    assert "50.0% every input is labelled" in get_section_text(report, "accuracy")
    assert re.search(r"ant 4 25% 25.25 100% .* bee 2 100% 100", get_section_text(report, "classes"))
    assert "ant → cow 2 0 ant → no class fits 1 0" in get_section_text(report, "confusions")
    assert 'id="budgets"' not in report.html


@pytest.mark.parametrize("method", ["auto", "gini", "random", "deepfpc"])
def test_expected_errors_follow_the_runs_own_order(monitor, method, monkeypatch):
    monkeypatch.setattr(pool_sample, "TOP_ROW_COUNT", 300)
    monkeypatch.setattr(pool_sample, "MAX_RANDOM_ROWS", 1500)
    rng = np.random.default_rng(2)
    logits = rng.normal(size=(6000, 4)) * 3
    truth = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    run = tipray.score(tipray.Outputs(logits), monitor, method=method)
    ids = run.ranking()["id"].to_numpy()
    run.add_labels(ids[:400:2], truth[ids[:400:2]])
    unlabelled = np.delete(ids, np.s_[:400:2])
    error_counts = np.cumsum(truth[unlabelled] != logits.argmax(1)[unlabelled])
    forecast = figures.ErrorForecast.from_analysis(PoolAnalysis(Estimator(run)))
    assert forecast.row_count == 5800
    assert forecast.compute_expected_errors([250, 1000, 5800]) == pytest.approx(
        error_counts[[249, 999, -1]], rel=0.25
    )
    assert f"ranked by {method}" in get_section_text(run.report(), "accuracy")


def test_expected_errors_add_up_to_the_measured_accuracy():
    run = tipray.score(tipray.Outputs(np.linspace(2, 9, 1000)))
    ids = run.select(200, goal="accuracy")
    run.add_labels(ids, (ids % 3 > 0).astype(int))  # far worse than the model believes
    forecast = figures.ErrorForecast.from_analysis(PoolAnalysis(Estimator(run)))
    assert forecast.expected_error_count + np.sum(ids % 3 == 0) == pytest.approx(
        1000 * (1 - run.estimate().accuracy)
    )


def test_the_methods_suggestion_replaces_the_runner_up(read_page_data):
    run = tipray.score(tipray.Outputs(np.tile([2.0, 1.5, 0.0], (50, 1))))
    ranking = run.ranking().drop_columns("suggested")
    run.set_result_tables(ranking.append_column("suggested", [np.full(50, 2)]), run.failed())
    report = run.report()
    assert {card["other"] for card in read_page_data(report)["galleries"]["suspects"]} == {2}
    # Each is wrong with the chance 1 - softmax(2, 1.5, 0)[0] = 0.426.
    assert "class 0 → class 2 0 21 Each" in get_section_text(report, "confusions")


def test_largest_class_prior_shift_is_listed_first(monitor):
    logits = np.random.default_rng(3).normal(size=(500, 4)) + np.array([9, 0, 0, 0])
    report = tipray.score(tipray.Outputs(logits), monitor, method="msp").report()
    assert re.search(
        r"Gini\) \S+ \S+ Predicted cat 2\d\.\d% 100\.0%", get_section_text(report, "changes")
    )


def test_a_text_models_inputs_are_shown_and_failures_are_counted(read_page_data):
    frame = pd.DataFrame({"logit": [0.1, np.nan, 3.0], "Text": ["so-so", "lost", "great"]})
    report = tipray.score(frame).report()
    assert [card["text"] for card in read_page_data(report)["galleries"]["suspects"]] == [
        "so-so",
        "great",
    ]
    assert "NaN or infinite 1" in get_section_text(report, "failed")


def test_text_replaces_the_image_only_if_the_uri_is_no_image(case, tmp_path, read_page_data):
    (tmp_path / "review.txt").write_text("so-so")
    for path, has_image in ((tmp_path / "review.txt", False), (case.paths[0], True)):
        run = tipray.score(pd.DataFrame({"logits": [[0.1, 0]], "text": "so-so", "path": str(path)}))
        [card] = read_page_data(run.report())["galleries"]["suspects"]
        assert (card["text"], "image" in card, "problem" in card) == ("so-so", has_image, False)


def test_report_is_written_when_images_or_outputs_are_missing(case, tmp_path, read_page_data):
    os.remove(case.paths[0])
    cards = {
        card["id"]: card for card in read_page_data(case.run.report())["galleries"]["suspects"]
    }
    assert cards["007"]["problem"] == "the file does not exist"
    assert "data:image" not in case.run.report(images=False).html

    np.save(tmp_path / "pool.npy", np.linspace(-3, 3, 20))
    tipray.score(tmp_path / "pool.npy", method="gini", out=tmp_path / "other")
    os.remove(tmp_path / "pool.npy")
    report = tipray.Run.open(tmp_path / "other").report()
    assert "pool.npy does not exist" in report.html
    assert report.counts["suspects"] == 20


def test_images_shrink_to_fit_the_page(case, monkeypatch, read_page_data):
    monkeypatch.setattr(page, "MAX_DATA_BYTES", 40_000)
    noise = np.random.default_rng(0).integers(256, size=(500, 600, 3), dtype=np.uint8)
    for row in case.run.ranking(5)["row"].to_pylist():
        Image.fromarray(noise).save(case.paths[row], "JPEG")
    assert 5_000 < len(json.dumps(read_page_data(case.run.report(suspects=5)))) < 40_000


def test_the_command_replaces_only_a_report(case, tmp_path, capsys):
    run, output_file = str(tmp_path / "run"), tmp_path / "mine.html"
    assert application.run_command(["report", run]) == application.run_command(["report", run]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == f"{run}/report.html"
    for _ in range(2):
        assert (
            application.run_command(
                ["report", run, "--out", str(output_file), "--suspects", "3", "--json"]
            )
            == 0
        )
        summary = json.loads(capsys.readouterr().out)
        assert summary == {"out": str(output_file), "suspects": 3, "sample": 0, "found": 0}
    output_file.write_text("my notes")
    assert application.run_command(["report", run, "--out", str(output_file)]) == 1
    assert output_file.read_text() == "my notes"


def test_scoring_again_removes_the_old_report(case, tmp_path):
    path = case.run.report().path
    tipray.score(tmp_path / "run", method="msp", out=tmp_path / "run", overwrite=True)
    assert not os.path.exists(path)


def test_notebook_reprs_are_short_and_escape_html(case):
    assert "&lt;img src=x&gt;é" in case.run._repr_html_()
    report = case.run.report()
    assert "<script" not in report._repr_html_()
    results = [
        report,
        case.run.pool,
        case.run.monitor,
        case.run.estimate(),
        case.run.evaluate(case.truth),
    ]
    assert all(len(repr(result).replace(report.path, "")) < 120 for result in results)


@pytest.mark.parametrize("method", ["auto", "gini"])
def test_a_large_pool_is_read_once(monitor, method, monkeypatch):
    run = tipray.score(
        tipray.Outputs(np.random.default_rng(0).normal(size=(300, 4))), monitor, method=method
    )
    expected = get_section_text(run.report(), "accuracy")
    monkeypatch.setattr(pool_analysis, "MAX_REREAD_LOGITS", 0)
    with mock.patch.object(type(run.pool), "take", side_effect=run.pool.take) as take:
        report = run.report()
    assert take.call_count == 1
    assert get_section_text(report, "accuracy") == expected
    assert "cat" in get_section_text(report, "classes")


def test_duplicates_are_folded_into_one_card(read_page_data):
    run = tipray.score(tipray.Outputs(np.linspace(0.1, 3, 10)), method="gini")
    originals = pa.array([None, 0, 0, None, 3, None, 7, None, None, 0], pa.int64())
    run.set_result_tables(run.ranking().append_column("duplicate_of", originals), run.failed())
    run.add_labels([3], [1])
    cards = read_page_data(run.report(suspects=3))["galleries"]["suspects"]
    assert [(card["id"], card.get("duplicates")) for card in cards] == [
        ("0", 3),
        ("5", None),
        ("6", 1),
    ]


def test_long_texts_and_many_errors_stay_within_the_size_limit(monkeypatch, read_page_data):
    monkeypatch.setattr(page, "MAX_DATA_BYTES", 300_000)
    run = tipray.score(pd.DataFrame({"logit": np.linspace(1, 2, 1500), "text": "<語>" * 600}))
    run.add_labels(range(1000), [0] * 1000)
    report = run.report(suspects=50)
    assert len(report.html.encode()) < 400_000
    assert report.counts["suspects"] == 50
    assert f"{1000 - report.counts['found']} more do not fit" in report.html


def test_comparison_page_plots_each_run_and_links_its_report(monitor, tmp_path):
    rng, runs = np.random.default_rng(0), []
    for week, scale in enumerate((4, 4, 1), 1):
        logits = rng.normal(size=(400, 4)) * scale
        runs.append(
            tipray.score(tipray.Outputs(logits), monitor, out=tmp_path / f"<w{week}>" / "run")
        )
    ids = runs[-1].select(100, goal="accuracy")
    runs[-1].add_labels(ids, (logits + rng.gumbel(size=logits.shape)).argmax(1)[ids])
    runs[0].report()
    arguments = [*(str(run.location) for run in runs), "--report", str(tmp_path / "weeks.html")]
    assert application.run_command(["compare", *arguments]) == 0
    report = tipray.compare(*runs).report(tmp_path / "weeks.html")  # replaces that file
    assert (tmp_path / "weeks.html").read_text() == report.html
    heights = list(map(float, re.findall(r'<circle .*?cy="(.*?)"', report.html)))
    assert 0 <= max(heights[:2]) < heights[2] <= 130
    assert report.html.count('class="whisker"') == 1
    assert runs[-1].estimate().range_text in get_section_text(report, "accuracy")
    assert '<a href="./%3Cw1%3E/run/report.html">&lt;w1&gt;</a>' in report.html
