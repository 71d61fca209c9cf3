"""The kinds of input file, by suffix."""

IMAGES, PARQUET, TAR, ARRAYS = "images", "Parquet files", "tar files", "arrays"
TEXT, JSON = "text files", "JSON files"
DOCUMENTS = "text documents"  # .txt files that are inputs, not tables
# In order of precedence: a directory holds the first kind of which it has a file.
SUFFIXES_BY_KIND = {
    IMAGES: (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
        *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif", ".hif"),
    ),
    PARQUET: (".parquet", ".pq"),
    TAR: (".tar", ".tar.gz", ".tgz"),
    ARRAYS: (".npz", ".npy", ".pt", ".pth"),
    TEXT: (".csv", ".tsv", ".txt"),
    JSON: (".jsonl", ".ndjson", ".json"),
}


def get_file_kind(path: str) -> str | None:
    """Return the kind of file that the suffix of `path` indicates, or None."""
    path = path.lower()
    return next(
        (kind for kind, suffixes in SUFFIXES_BY_KIND.items() if path.endswith(suffixes)), None
    )


def is_hidden(name: str) -> bool:
    """Return whether a file or directory `name` is hidden or holds macOS metadata."""
    return name.startswith(".") or name == "__MACOSX"
