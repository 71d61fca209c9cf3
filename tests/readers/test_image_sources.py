"""Directories, their metadata files, and WebDataset tar files."""

import io
import tarfile

import pytest

from tipray import TiprayError
from tipray.data.inputs import InvalidInputError
from tipray.readers import webdataset
from tipray.readers.dispatch import open_data


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


def read_rows(data, **options):
    return open_data(data, **options).read_listing().to_pydict()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,label,site\nb.png,elm,x\na.png,oak,y\n"),
        ("_classes.csv", "filename, elm, oak\nb.png, 1, 0\na.png, 0, 1\n"),
        (
            "metadata.jsonl",
            '{"file_name":"a.png","label":"oak"}\n{"file_name":"b.png","label":"elm"}',
        ),
    ],
)
def test_metadata_file_labels_a_directory(name, text, tmp_path):
    create_files(tmp_path, "train/a.png", "train/b.png", "train/c.png")
    (tmp_path / "train" / name).write_text(text)
    rows = read_rows(tmp_path)
    assert rows["id"] == ["train/a.png", "train/b.png", "train/c.png"]
    assert rows["label"] == ["oak", "elm", None]


@pytest.mark.parametrize("prefix", ["", ".\\", "D:\\data\\trees\\", "\\\\server\\trees\\"])
def test_manifest_with_windows_paths(prefix, tmp_path):
    create_files(tmp_path, "oak/1.png", "elm/1.png")
    (tmp_path / "a.csv").write_text(f"photo,label\n{prefix}oak\\1.png,0\n{prefix}elm\\1.png,1\n")
    assert read_rows(tmp_path / "a.csv")["uri"] == [
        f"{tmp_path}/oak/1.png",
        f"{tmp_path}/elm/1.png",
    ]


def test_manifest_of_stems(tmp_path):
    create_files(tmp_path, "007.png", "8.png")
    (tmp_path / "a.csv").write_text("code,label\n007,0\n8,1\n")
    rows = read_rows(tmp_path / "a.csv", columns={"path": "code"})
    assert (rows["id"], rows["uri"][0]) == (["007", "8"], f"{tmp_path}/007.png")


def test_unrelated_metadata_file_is_ignored_with_a_warning(tmp_path, caplog):
    create_files(tmp_path, "a.png")
    (tmp_path / "metadata.csv").write_text("file_name,label\nother.png,oak\n")
    assert "label" not in read_rows(tmp_path)
    assert "Ignored metadata.csv" in caplog.text


def test_soft_labels_are_not_outputs_when_a_model_is_given(tmp_path):
    create_files(tmp_path, "a.png", "b.png")
    (tmp_path / "a.csv").write_text("path,oak,elm\na.png,0.25,0.75\nb.png,0.5,0.5\n")
    assert read_rows(tmp_path / "a.csv", has_model=True)["id"] == ["a.png", "b.png"]


def test_skipped_files_are_named(tmp_path, caplog):
    create_files(tmp_path, "a.png", "b.HEIC", "scan.dcm", ".hidden.png")
    assert open_data(tmp_path).skipped_count == 2
    assert "'.hidden.png', 'scan.dcm'" in caplog.text


def test_brace_patterns(tmp_path):
    create_files(tmp_path, "a/08.png", "a/09.png", "a/10.png", "b/09.png")
    assert read_rows(f"{tmp_path}/a/{{08..10}}.png")["id"] == ["08.png", "09.png", "10.png"]
    assert read_rows(f"{tmp_path}/{{a,b}}/*9.png")["id"] == ["a/09.png", "b/09.png"]
    for pattern in ("{0..9999999999}.tar", "{0..999}{0..999}{0..999}.tar"):
        with pytest.raises(TiprayError, match="more than 100,000 paths"):
            open_data(tmp_path / pattern)


def write_tar(path, *members):
    """Write `members`: (name, text) for a file, or (name, link type, target)."""
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as archive:
        for name, *content in members:
            info = tarfile.TarInfo(name)
            if len(content) == 2:
                info.type, info.linkname = content
            else:
                info.size = len(content[0])
            archive.addfile(info, io.BytesIO(content[-1].encode()))
    return path


@pytest.mark.parametrize("suffix", [".tar", ".tgz"])
def test_tar_labels_follow_sample_keys(suffix, tmp_path):
    path = write_tar(
        tmp_path / f"a{suffix}",
        *[("v1.0/a.left.jpg", "1"), ("v1.0/a.CLS", "3")],
        *[("b.1.cls", "4"), ("b.1.jpg", "2"), ("b.2.jpg", "3"), ("b.2.cls", "5")],
        *[("c.png", "4"), ("c.json", '{"label": "oak"}'), ("__meta__/d.jpg", "5")],
    )
    rows = read_rows(path)
    assert rows["id"] == ["v1.0/a.left.jpg", "b.1.jpg", "b.2.jpg", "c.png"]
    assert rows["label"] == ["3", "4", "5", "oak"]


def test_tar_sample_with_a_mask_needs_a_choice(tmp_path):
    path = write_tar(tmp_path / "a.tar", ("a.jpg", "1"), ("a.mask.png", "2"), ("a.cls", "7"))
    with pytest.raises(TiprayError, match=r"several images \('jpg', 'mask.png'\)"):
        open_data(path)
    assert read_rows(path, columns={"image": "jpg"})["id"] == ["a.jpg"]


def test_tar_links_are_rows(tmp_path):
    path = write_tar(
        tmp_path / "a.tar",
        ("d/early.jpg", tarfile.SYMTYPE, "../a.jpg"),
        ("a.jpg", "pixels"),
        ("hard.jpg", tarfile.LNKTYPE, "a.jpg"),
        ("outside.jpg", tarfile.SYMTYPE, str(tmp_path / "a.tar")),
    )
    (shard,) = open_data(path).shards
    *fetchers, broken = shard.open()[0]
    assert [fetch() for fetch in fetchers] == [b"pixels"] * 3
    assert shard.row_count == 4
    with pytest.raises(InvalidInputError, match="link"):
        broken()


@pytest.mark.parametrize("max_indexed_bytes", [0, 1 << 30])
def test_duplicate_tar_ids_are_found_when_opening(max_indexed_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(webdataset, "MAX_INDEXED_LOCAL_BYTES", max_indexed_bytes)
    paths = [write_tar(tmp_path / name, ("0.jpg", "x")) for name in ("a.tar", "b.tar")]
    assert read_rows(paths)["id"] == ["a.tar/0.jpg", "b.tar/0.jpg"]
    with pytest.raises(TiprayError, match="duplicate ids"):
        open_data(write_tar(tmp_path / "c.tar", ("0.jpg", "x"), ("./0.jpg", "y")))
