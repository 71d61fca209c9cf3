"""Resolution of true classes in `fit`, and its accuracy check."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tipray
from tipray.pipeline.labelled_pool import LabelledPool
from tipray.readers.dispatch import open_data


def make_outputs(classes, accuracy=0.9, row_count=600, present=None):
    """Return logits, and the true class of each row."""
    random = np.random.default_rng(0)
    truth = random.permutation(np.resize(present or np.arange(classes), row_count))
    other_classes = (truth + random.integers(1, classes, row_count)) % classes
    prediction = np.where(random.random(row_count) < accuracy, truth, other_classes)
    return random.normal(size=(row_count, classes)) + 9 * np.eye(classes)[prediction], truth


def make_paths(names):
    return [f"{name}/{row}.png" for row, name in enumerate(names)]


def read_labelled_pool(logits, **options):
    return LabelledPool.from_pool(open_data(tipray.Outputs(logits, **options)))


def test_subset_of_class_directories_keeps_indices():
    names = np.array(["owl", "cat", "dog", "ant", "bee"])
    logits, truth = make_outputs(5, present=[0, 3])
    assert (
        read_labelled_pool(logits, ids=make_paths(names[truth]), classes=names).labels == truth
    ).all()


def test_wordnet_directories_of_an_imagenet_subset():
    directories = {0: "n01440764", 217: "n02102040", 701: "n03888257"}
    logits, truth = make_outputs(1000, row_count=60, present=list(directories))
    assert (
        read_labelled_pool(logits, ids=make_paths(map(directories.get, truth))).labels == truth
    ).all()


@pytest.mark.parametrize("present", [None, [0, 2, 3, 17, 100, 999]])
@pytest.mark.parametrize(("order", "key"), [("numeric", int), ("lexicographic", str)])
def test_numbered_directories_use_the_most_accurate_order(order, key, present, caplog):
    names = np.array(sorted(map(str, range(1000)), key=key))
    logits, truth = make_outputs(1000, row_count=1000, present=present)
    assert (read_labelled_pool(logits, ids=make_paths(names[truth])).labels == truth).all()
    assert f"in {order} order" in caplog.text


def test_lexicographic_directories_with_named_classes():
    directories = np.array(sorted(map(str, range(12))))
    logits, truth = make_outputs(12, present=[1, 2, 5, 11])
    labelled = read_labelled_pool(
        logits, ids=make_paths(directories[truth]), classes=list("abcdefghijkl")
    )
    assert (labelled.labels == truth).all()


def test_directories_numbered_from_one_become_class_names():
    logits, truth = make_outputs(4)
    labelled = read_labelled_pool(logits, ids=make_paths(truth + 1))
    assert (labelled.labels == truth).all()
    assert labelled.pool.origin.classes == ("1", "2", "3", "4")


def test_nested_class_directories():
    names = np.array(["cat", "dog"])
    logits, truth = make_outputs(2)
    ids = [f"site-a/{path}" for path in make_paths(names[truth])]
    assert (read_labelled_pool(logits, ids=ids, classes=names).labels == truth).all()


def test_unknown_names_map_lexicographically_and_none_is_no_class():
    logits, truth = make_outputs(3)
    labels = np.array(["ant", "bee", "cat", "none"])[np.append(3, truth[1:])]
    labelled = read_labelled_pool(logits, labels=labels)
    assert (labelled.labels == np.append(-1, truth[1:])).all()
    assert labelled.pool.origin.classes == ("ant", "bee", "cat")


def test_names_inferred_from_training_apply_to_validation():
    names, (logits, truth) = np.array(["ant", "bee", "cat"]), make_outputs(3)
    train = tipray.Outputs(logits, labels=names[truth])
    monitor = tipray.fit(
        train, tipray.Outputs(logits[truth > 0] * 1.1, labels=names[truth[truth > 0]])
    )
    assert sorted(monitor.validation.labels) == sorted(truth[truth > 0])


def test_unsorted_names_require_the_class_list():
    logits, truth = make_outputs(3)
    with pytest.raises(tipray.TiprayError, match=r"classes=.*class order"):
        read_labelled_pool(logits, labels=np.array(["ant", "cat", "bee"])[truth])


def test_misspelled_class_is_refused():
    logits, truth = make_outputs(3)
    with pytest.raises(tipray.TiprayError, match="'dgo' is not one of"):
        read_labelled_pool(
            logits, labels=np.array(["cat", "dgo", "eel"])[truth], classes=["cat", "dog", "emu"]
        )


def test_numeric_class_names():
    logits, truth = make_outputs(3)
    for classes in ([1, 2, 3], [-1, 0, 1], [10, 20, 50]):
        assert (
            read_labelled_pool(logits, labels=np.array(classes)[truth], classes=classes).labels
            == truth
        ).all()


def test_dataset_names_map_to_model_classes(tmp_path):
    logits, truth = make_outputs(2)
    names = '{"info": {"features": {"label": {"names": ["dog", "cat"]}}}}'
    columns = {"prob_cat": logits.argmax(1) == 0, "prob_dog": logits.argmax(1) == 1}
    columns = {name: column.astype(float) for name, column in columns.items()}
    table = pa.table(columns | {"label": 1 - truth}, metadata={"huggingface": names})
    pq.write_table(table, tmp_path / "data.parquet")
    assert (LabelledPool.from_pool(open_data(tmp_path / "data.parquet")).labels == truth).all()


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda truth: truth + 1, "count from 1"),
        (lambda truth: np.minimum(truth + 1, 9), "count from 1"),
        (lambda truth: 9 - truth, "class order seems wrong"),
        (lambda truth: np.random.default_rng(1).permutation(truth), "preprocessing"),
    ],
)
def test_accuracy_near_chance_stops_fit_and_names_the_cause(corrupt, cause):
    logits, truth = make_outputs(10)
    with pytest.raises(tipray.TiprayError, match=cause):
        tipray.fit(validation=tipray.Outputs(logits, labels=corrupt(truth)))


def test_binary_model_within_sampling_error_of_chance_is_refused():
    logits, truth = make_outputs(2, accuracy=0.55, row_count=200)
    with pytest.raises(tipray.TiprayError, match="chance is 50"):
        read_labelled_pool(logits, labels=truth)


def test_weak_model_is_accepted():
    logits, truth = make_outputs(4, accuracy=0.41)
    assert (read_labelled_pool(logits, labels=truth).labels == truth).all()


@pytest.mark.parametrize(
    "names", [["a1", "a2", "a10", "b", "c"], ["ant", "Bee", "cat", "Doe", "Eel"]]
)
def test_natural_and_case_insensitive_orders_are_recognized(names):
    logits, truth = make_outputs(5)
    assert (read_labelled_pool(logits, labels=np.array(names)[truth]).labels == truth).all()


@pytest.mark.parametrize("classes", [None, list("abcdefgh")])
def test_two_swapped_classes_among_many_are_refused(classes):
    logits, truth = make_outputs(8)
    with pytest.raises(tipray.TiprayError, match="2 classes are predicted as one another"):
        read_labelled_pool(logits, labels=np.array(list("abcdefhg"))[truth], classes=classes)
