import json
from importlib import import_module
from unittest.mock import ANY
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tipray
from tests.support.synthetic_data import make_labelled_logits, make_labelled_outputs
from tipray.cli.application import run_command
from tipray.filesystem.location import Location
from tipray.pipeline.clustering import BoxFitter
from tipray.pipeline.labelled_pool import LabelledPool
from tipray.ranking.metrics import compute_atpf
from tipray.readers.dispatch import open_data
from tipray.sweeps import box_trials, recommendation
from tipray.sweeps.held_out import create_evaluation_splits, split_fit_and_holdout
from tipray.sweeps.search import Search, Trial

SPACE = tipray.Space(correct_clusters=[1, 3, 6], error_clusters=[2, 4])


@pytest.fixture
def split_paths(tmp_path):
    for seed, name in enumerate(("train", "validation")):
        logits, labels = make_labelled_logits(1200, seed=seed)
        np.savez(tmp_path / f"{name}.npz", logits=logits, labels=labels)
    return tmp_path / "train.npz", tmp_path / "validation.npz"


@pytest.fixture
def fit_calls(monkeypatch):
    calls, fit = [], BoxFitter.fit
    monkeypatch.setattr(BoxFitter, "fit", lambda *args: calls.append(1) or fit(*args))
    return calls


def compute_atpf_with_public_api(validation, split, monitor, method):
    saved, rows = np.load(validation), split.batch.row_indices
    run = tipray.score(tipray.Outputs(saved["logits"][rows]), monitor, method=method)
    is_error = (saved["logits"].argmax(1) != saved["labels"])[rows]
    return compute_atpf(is_error[run.ranking()["row"].to_numpy()])


@pytest.mark.parametrize("method", ["deepfpc", "deepabstraction"])
def test_trials_match_refits_and_share_fits(split_paths, tmp_path, fit_calls, method):
    result = tipray.sweep(*split_paths, out=tmp_path / "sweep", space=SPACE, method=method)
    assert (len(fit_calls), len(result.trials)) == (3 + 1, 6)  # the best is fitted again
    selection_split, test_split = create_evaluation_splits(
        LabelledPool.from_pool(open_data(split_paths[1])), seed=0
    )
    for trial in result.trials.to_pylist():
        monitor = tipray.fit(
            *split_paths, **{name: trial[name] for name in box_trials.CLUSTER_OPTIONS}
        )
        assert trial["atpf"] == compute_atpf_with_public_api(
            split_paths[1], selection_split, monitor, method
        )
    assert result.trials["atpf"][0].as_py() == max(result.trials["atpf"].to_pylist())

    saved = tipray.Monitor.open(tmp_path / "sweep" / "monitor")
    assert saved.fingerprint == tipray.fit(*split_paths, **result.best).fingerprint
    assert result.report["atpf"] == {
        "best": compute_atpf_with_public_api(split_paths[1], test_split, saved, method),
        "gini": compute_atpf_with_public_api(split_paths[1], test_split, None, "gini"),
        "auto": ANY,
    }


@pytest.mark.parametrize("inputs", ["validation", "train", "validation as a pool", "copy"])
def test_auto_is_not_fitted_on_the_test_split(split_paths, tmp_path, monkeypatch, inputs):
    fitted_rows, scored_rows = set(), set()
    compare = import_module("tipray.sweeps.sweep").compare_rankings

    def record_rows(scorer, monitor, splits, seed):
        fitted_rows.update(map(bytes, monitor.validation.logits))
        scored_rows.update(map(bytes, splits[0].batch.logits))
        return compare(scorer, monitor, splits, seed)

    monkeypatch.setattr(import_module("tipray.sweeps.sweep"), "compare_rankings", record_rows)
    train, validation = split_paths
    saved = np.load(validation)
    copy = tipray.Outputs(saved["logits"][::-1], labels=saved["labels"][::-1])
    result = tipray.sweep(
        None if inputs == "validation" else train,
        validation,
        pools={"validation as a pool": [validation], "copy": [copy]}.get(inputs, []),
        out=tmp_path / "sweep",
        space=SPACE,
    )
    assert len(scored_rows) >= 300
    assert fitted_rows.isdisjoint(scored_rows)
    assert len(fitted_rows | scored_rows) == len(result.monitor.validation) == 1200


def test_training_rows_in_a_pool_are_not_evaluated(split_paths, tmp_path):
    train, validation = map(np.load, split_paths)
    arrays = {name: np.concatenate([validation[name], train[name][:500]]) for name in train}
    with_overlap, without_overlap = (
        tipray.sweep(split_paths[0], pools=[pool], out=tmp_path / name, space=SPACE)
        for name, pool in {"first": tipray.Outputs(**arrays), "second": split_paths[1]}.items()
    )
    assert with_overlap.trials == without_overlap.trials


def test_columns_option_names_the_label_column(tmp_path):
    logits, labels = make_labelled_logits(400)
    table = pa.table({"logits": list(logits), "first": labels, "second": labels[::-1]})
    pq.write_table(table, tmp_path / "validation.parquet")
    arguments = ["--validation", str(tmp_path / "validation.parquet"), "--columns", "label=first"]
    assert run_command(["sweep", *arguments, "--tau", "0.5", "--out", str(tmp_path / "out")]) == 0
    counts = tipray.Monitor.open(tmp_path / "out" / "monitor").splits["validation"]
    assert counts["errors"] == np.sum(logits.argmax(1) != labels)


def test_command_recommends_auto_where_it_wins(tmp_path, capsys):
    logits, labels = make_labelled_logits(3000)
    logits[:, 0] += 3  # a bias, which confidence alone cannot detect
    np.savez(tmp_path / "validation.npz", logits=logits, labels=labels)
    arguments = ["sweep", "--validation", str(tmp_path / "validation.npz"), "--tau", "0.5"]
    assert run_command([*arguments, "--out", str(tmp_path / "first")]) == 0
    assert "--method auto" in capsys.readouterr().out.splitlines()[-1]
    assert run_command([*arguments, "--out", str(tmp_path / "second"), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["atpf"]["auto"] > max(result["atpf"]["best"], result["atpf"]["gini"])
    assert (result["recommended_method"], result["recommended_estimator"]) == ("auto", None)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [((1, 2, 3), "deepfpc"), ((2, 1, 3), "auto"), ((3, 2, 1), "gini"), ((1, 1, 1), "auto")],
)
def test_method_with_lowest_loss_is_recommended(losses, expected):
    losses_by_name = dict(zip(("best", "auto", "gini"), losses, strict=True))
    assert recommendation.choose_method(losses_by_name, "deepfpc") == expected


def test_fit_selection_and_test_rows_are_disjoint():
    data = LabelledPool.from_pool(open_data(make_labelled_outputs(401)))
    fit_data, held_out = split_fit_and_holdout(data, seed=0)
    selection_split, test_split = create_evaluation_splits(held_out, seed=0)
    rows = [
        np.flatnonzero(fit_data.labels >= 0),
        selection_split.batch.row_indices,
        test_split.batch.row_indices,
    ]
    assert sorted(np.concatenate(rows)) == list(range(401))
    assert abs(int(selection_split.is_error.sum()) - int(test_split.is_error.sum())) <= 1


def test_best_trial_is_refitted_on_all_validation_rows_without_train(split_paths, tmp_path):
    space = tipray.Space(tau=[0.2, 0.5])
    result = tipray.sweep(validation=split_paths[1], out=tmp_path / "sweep", space=space)
    assert result.monitor.fingerprint == tipray.fit(None, split_paths[1], **result.best).fingerprint


def test_interrupted_sweep_reuses_trials_and_fits(split_paths, tmp_path, fit_calls, monkeypatch):
    uninterrupted = tipray.sweep(*split_paths, out=tmp_path / "uninterrupted", space=SPACE)
    evaluated, loss = [], box_trials.BoxObjective.compute_loss

    def interrupt_fourth_trial(self, parameters):
        evaluated.append(parameters)
        if len(evaluated) == 4:
            raise KeyboardInterrupt
        return loss(self, parameters)

    monkeypatch.setattr(box_trials.BoxObjective, "compute_loss", interrupt_fourth_trial)
    with pytest.raises(KeyboardInterrupt):
        tipray.sweep(*split_paths, out=tmp_path / "sweep", space=SPACE)
    assert not (tmp_path / "sweep" / "monitor").exists()
    assert (
        tipray.sweep(*split_paths, out=tmp_path / "sweep", space=SPACE).trials
        == uninterrupted.trials
    )
    assert (len(evaluated), len(fit_calls)) == (7, 2 * (3 + 1))


def run_search(directory, strategy, max_trial_count=None):
    search = Search(
        {"x": list(range(30)), "y": list(range(30))}, strategy, Location(str(directory))
    )
    while len(search.trials) != max_trial_count and (parameters := search.ask()):
        search.tell(
            Trial(parameters, (parameters["x"] - 21) ** 2 + (parameters["y"] - 8) ** 2, False)
        )
    return search.rank_trials()


@pytest.mark.parametrize("kind", ["random", "optuna"])
def test_resumed_search_suggests_no_duplicates(tmp_path, kind):
    run_search(tmp_path, tipray.Strategy(kind, 20), max_trial_count=8)
    trials = run_search(tmp_path, tipray.Strategy(kind, 20))
    assert len({tuple(trial.parameters.values()) for trial in trials}) == len(trials) == 20


def test_optuna_has_lower_median_loss_than_random_search(tmp_path):
    optuna, random = (
        np.median([trial.loss for trial in run_search(tmp_path / kind, tipray.Strategy(kind, 40))])
        for kind in ("optuna", "random")
    )
    assert optuna < random / 2


def test_command_writes_trials_heat_map_and_monitor(split_paths, tmp_path, capsys):
    out = tmp_path / "sweep"
    data = ["--train", str(split_paths[0]), "--pools", str(split_paths[1]), "--out", str(out)]
    assert run_command(["sweep", *data, "--search", "random", "--trials", "5"]) == 0
    assert "gini" in capsys.readouterr().out
    cell_texts = [text.text for text in ElementTree.parse(out / "heat-map.svg").iterfind("{*}text")]
    assert all(
        f"{atpf:.2f}" in cell_texts
        for atpf in pq.read_table(out / "trials.parquet")["atpf"].to_pylist()
    )
    assert tipray.score(split_paths[1], out / "monitor", method="deepfpc").facts.ranked == 1200


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--train {0}", "pass --validation"),
        ("--train {0} --validation {0}", "are also in --train"),
        ("--train {0} --pools {0}", "were fitted on it"),
        ("--validation {1} --limit 3", "too few errors"),
        (
            "--validation {1} --tau 0.1 --error-clusters 2",
            "cannot be combined with --correct-clusters",
        ),
        ("--validation {1} --members 5", "not an option of deepfpc"),
        ("--validation {1} --correct-clusters 0 1", "at least 1"),
        ("--validation {1} --method mlp-ensemble --dropout 1", "must be in [0, 1)"),
        ("--validation {1} --trials 5", "--trials 5 needs --search random"),
    ],
)
def test_invalid_arguments_fail_without_creating_output(
    split_paths, tmp_path, capsys, arguments, message
):
    assert (
        run_command(
            ["sweep", *arguments.format(*split_paths).split(), "--out", str(tmp_path / "out")]
        )
        == 1
    )
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
