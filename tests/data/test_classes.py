import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tipray.core.errors import TiprayError
from tipray.data.classes import NO_CLASS, UNLABELLED, ClassVocabulary, UnknownClassError
from tipray.data.imagenet import get_imagenet_aliases
from tipray.readers.class_files import read_class_names

PETS = ClassVocabulary(3, ("cat", "Hot dog", "owl, Strix aluco"))


@pytest.mark.parametrize(
    ("label", "index"),
    [
        *[("cat", 0), (" CAT ", 0), ("hot_dog", 1), ("Hot\u00a0dog", 1), ("strix aluco", 2)],
        *[
            ("2", 2),
            ("2.0", 2),
            ("2,00", 2),
            ("002", 2),
            ("2.00E+00", 2),
            (2, 2),
            (2.0, 2),
            (b"cat", 0),
        ],
        *[("none", NO_CLASS), ("None", NO_CLASS)],
        *[("", UNLABELLED), (None, UNLABELLED), (float("nan"), UNLABELLED)],
    ],
)
def test_encode_label_variants(label, index):
    assert PETS.encode_label(label) == index


@pytest.mark.parametrize(
    ("label", "cause"),
    [("3", "count from 1"), (3, "count from 1"), (-1, "write `none`"), (1.5, "1.5"), ("ct", "cat")],
)
def test_unknown_label_names_its_cause(label, cause):
    with pytest.raises(UnknownClassError, match=cause):
        PETS.encode_label(label)


def test_unknown_label_names_its_first_row():
    with pytest.raises(UnknownClassError) as raised:
        PETS.encode_labels(pa.array(["cat", "cat", "cow", "cow"]))
    assert raised.value.row_index == 2


def test_names_that_look_like_indices_are_never_mixed_with_them():
    stars = ClassVocabulary(3, ("1", "2", "3"))
    assert [stars.encode_label(label) for label in ("1", "3", "3.0", 1)] == [0, 2, 2, 1]
    with pytest.raises(UnknownClassError):
        stars.encode_label("0")


def test_numbers_that_cannot_be_indices_are_names():
    limits = ClassVocabulary(3, ("30", "50", "80"))
    assert [limits.encode_label(label) for label in (50, "80", 0, "1")] == [1, 2, 0, 1]


def test_name_of_two_classes_is_refused():
    with pytest.raises(UnknownClassError, match=r"\[0, 2\]"):
        ClassVocabulary(3, ("crane", "cat", "crane")).encode_label("crane")


@pytest.fixture(scope="module")
def imagenet():
    """The first name of each class, as torchvision lists them. Two are "crane"."""
    return [names[1] for names in get_imagenet_aliases(1000, None)]


def test_wordnet_ids_of_a_model_with_all_of_imagenet(imagenet):
    ids = ["n01440764", "n02012849", "n03126707", "n15075141_12.JPEG"]
    for names in (None, imagenet):
        assert [ClassVocabulary(1000, names).encode_label(value) for value in ids] == [
            0,
            134,
            517,
            999,
        ]


@pytest.mark.parametrize(
    "names",
    [
        ("n03028079", "n01440764"),
        ("n03028079 church, church building", "n01440764 tench, Tinca tinca"),
        ("church", "tench"),
    ],
)
def test_wordnet_ids_map_through_the_model_classes(names):
    classes = ClassVocabulary(2, names)
    assert [classes.encode_label(label) for label in ("n01440764", "n03028079", "tench")] == [
        1,
        0,
        1,
    ]
    with pytest.raises(UnknownClassError):
        classes.encode_label("n01443537")


def test_reordered_imagenet_classes_are_matched_by_name(imagenet):
    names = sorted(imagenet)
    assert names[ClassVocabulary(1000, names).encode_label("n01440764")] == "tench"


@given(st.lists(st.text("ab A_,='12", max_size=4), min_size=2, max_size=6))
def test_format_label_round_trips(names):
    classes = ClassVocabulary(len(names), names)
    if not classes.has_ambiguous_numeric_names:
        assert all(
            classes.encode_label(classes.format_label(value)) == value
            for value in range(len(names))
        )


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".txt", "cat\nhot dog\nchouette hulotte"),
        (".txt", "\ufeffcat \r\nhot dog\r\nchouette hulotte\r\n\r\n"),
        (".txt", "cat, hot dog, chouette hulotte"),
        (".txt", "0 cat\n1 hot dog\n2 chouette hulotte\n"),
        (".txt", "2: chouette hulotte\n0: cat\n1: hot dog\n"),
        (".csv", "index,name\n0,cat\n1,hot dog\n2,chouette hulotte\n"),
        (".csv", "Pets;;\n;;\nClass ID;Name;Images\n2;hot dog;9\n1;cat;4\n3;chouette hulotte;\n"),
        (".csv", ',label,name,note\n0,2,chouette hulotte,"a, b"\n1,0,cat,\n2,1,hot dog,c\n'),
        (".tsv", "class\tindex\tcount\ncat\t0\t2\nhot dog\t1\t1\nchouette hulotte\t2\t0\n"),
        (".csv", "id,name,n\n0,cat,1\n1,hot dog,1\n2,chouette hulotte,1\nTotal,,3\n"),
        (".csv", "cat;0\nhot dog;1\nchouette hulotte;2\n"),
        (".csv", 'label\n"cat"\n"hot dog"\n"chouette hulotte"\n'),
        (".txt", "hot dog 1\ncat 0\nchouette hulotte 2\n"),
        (".txt", "{1: 'hot dog',\n 0: 'cat',\n 2: 'chouette hulotte'}"),
        (".py", "CLASSES = ('cat', 'hot dog', 'chouette hulotte')\n"),
        (".yaml", "nc: 3\nnames: [cat, hot dog, chouette hulotte]\n"),
        (".yml", "names:\n  1: hot dog\n  0: cat\n  2: chouette hulotte\n"),
        (".csv", "label,species\n1,hot dog\n0,cat\n2,chouette hulotte\n"),
        (".json", '["cat", "hot dog", "chouette hulotte"]'),
        (".json", '{"hot dog": 1, "cat": 0, "chouette hulotte": 2}'),
        (".json", '{"id2label": {"0": "cat", "1": "hot dog", "2": "chouette hulotte"}}'),
    ],
)
def test_files_of_class_names(tmp_path, suffix, text):
    (file := tmp_path / f"classes{suffix}").write_text(text, newline="")
    assert read_class_names(str(file)) == ("cat", "hot dog", "chouette hulotte")


def test_class_name_keeps_its_commas(tmp_path):
    (file := tmp_path / "classes.txt").write_text("tench, Tinca tinca\ngoldfish, Carassius\n")
    assert read_class_names(str(file)) == ("tench, Tinca tinca", "goldfish, Carassius")


def test_name_under_a_header_keeps_its_commas(tmp_path):
    (file := tmp_path / "classes.csv").write_text("index,name\n0,tench, Tinca tinca\n1,goldfish\n")
    assert read_class_names(str(file)) == ("tench, Tinca tinca", "goldfish")


def test_table_of_classes_keeps_its_wordnet_ids(tmp_path):
    (file := tmp_path / "classes.csv").write_text("id,wnid,name\n0,n03028079,a\n1,n01440764,b\n")
    assert ClassVocabulary(2, read_class_names(str(file))).encode_label("n01440764") == 1


def test_table_that_numbers_its_classes_in_two_ways_is_refused(tmp_path):
    (file := tmp_path / "classes.csv").write_text("id,index,name\n1,1,cat\n2,0,dog\n")
    with pytest.raises(TiprayError, match="number the classes differently"):
        read_class_names(str(file))


def test_empty_file_of_class_names_is_refused(tmp_path):
    (file := tmp_path / "classes.txt").write_text("\n")
    with pytest.raises(TiprayError, match="no class names"):
        read_class_names(str(file))


@pytest.mark.parametrize("classes", [{1: "a", 2: "b"}, {"a": 0, "b": 5}, {"a", "b"}])
def test_classes_without_a_definite_order_are_refused(classes):
    with pytest.raises(TiprayError, match="mapping"):
        read_class_names(classes)


def test_numbered_directory_names_in_class_to_idx_are_names():
    assert read_class_names({"0": 0, "1": 1, "2": 3, "10": 2}) == ("0", "1", "10", "2")


def test_stated_columns_of_a_class_table(tmp_path):
    (file := tmp_path / "classes.csv").write_text(
        "code,english,latin\n1,oak,quercus\n0,elm,ulmus\n"
    )
    assert read_class_names(file, {"index": "code", "name": "latin"}) == ("ulmus", "quercus")


@pytest.mark.parametrize("names", [("None", "a"), ("none", "(no class)")])
def test_class_named_none_is_distinct_from_no_class(names):
    classes = ClassVocabulary(2, names)
    indices = [NO_CLASS, 0, 1]
    assert [classes.encode_label(classes.format_label(index)) for index in indices] == indices
