"""A manifest of images, saved in the usual ways."""

import pytest

from tipray.core.errors import TiprayError
from tipray.readers.dispatch import open_data

PATHS = ["a b.png", "été/2.png"]
PLAIN = "path,label\na b.png,1\nété/2.png,0\n"
VARIANTS = {
    "plain": PLAIN.encode(),
    "excel": ("sep=;\r\nWeek 3;\r\n;\r\n" + PLAIN.replace(",", ";")).encode("cp1252"),
    "unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "typed": "\ufeff File Name , LABEL\n\n a b.png , 1 \nété/2.png, 0\n\n".encode(),
    "quoted": '"","image","label"\n"1","a b.png","1"\n"2","été/2.png","0"\n'.encode(),
    "no header": PLAIN.partition("\n")[2].encode(),
    "spaces": "a b.png 1\nété/2.png 0\n".encode(),
    "ids are paths": PLAIN.replace("path", "id").encode(),
}


@pytest.fixture
def manifest(tmp_path):
    (tmp_path / "été").mkdir()
    for path in PATHS:
        (tmp_path / path).touch()
    return tmp_path / "manifest.csv"


@pytest.mark.parametrize("variant", VARIANTS)
def test_manifest_variants(manifest, variant):
    manifest.write_bytes(VARIANTS[variant])
    rows = open_data(manifest).read_listing().to_pydict()
    assert (rows["id"], rows["label"]) == (PATHS, ["1", "0"])
    assert rows["uri"] == [str(manifest.parent / path) for path in PATHS]


@pytest.mark.parametrize("ids", [["007", "8"], [1234567890123456789, -1], ["1e5", "1.10"]])
def test_ids_and_passthrough_columns_are_preserved(manifest, ids):
    rows = [
        f"{row_id},{path},0{row},2.5"
        for row, (row_id, path) in enumerate(zip(ids, PATHS, strict=True))
    ]
    manifest.write_text("\n".join(["id,path,site,score", *rows]), "utf-8")
    listing = open_data(manifest).read_listing().to_pydict()
    assert (listing["id"], listing["site"], listing["input_score"]) == (
        ids,
        ["00", "01"],
        [2.5, 2.5],
    )


def test_an_unquoted_separator_names_its_line(manifest):
    manifest.write_text("path,label\n\na,b.png,1\n")
    with pytest.raises(TiprayError, match=r"line 3 .* has 3 cells"):
        open_data(manifest)
