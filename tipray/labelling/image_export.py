"""Export of a batch's images to one directory, for labelling without access to the pool."""

import io
import re

import pyarrow as pa
from PIL import Image

from tipray.core.concurrency import get_core_count, map_with_prefetch
from tipray.core.errors import TiprayError
from tipray.core.logging import get_logger
from tipray.core.progress import track_progress
from tipray.data.inputs import InvalidInputError
from tipray.filesystem.location import Location, PathLike
from tipray.modalities.image.decoding import IMAGE_FORMATS
from tipray.readers.fetch import read_image_bytes

logger = get_logger(__name__)

MAX_FILE_STEM_LENGTH = 80


def check_export_directory(path: PathLike | None, columns: list[str]) -> Location | None:
    """Return the empty directory `path`, after checking that the ranking's `columns` have a URI."""
    if path is None:
        return None
    if "uri" not in columns:
        raise TiprayError("`export_images=` has no images to export: the run's inputs have no path")
    directory = Location.parse(path)
    if directory.is_file() or any(not name.startswith(".") for name in directory.list_names()):
        raise TiprayError(f"{directory} is not empty: set `export_images=` to a new directory")
    return directory


def export_images(batch: pa.Table, directory: Location) -> pa.Table:
    """Copy the images, named in batch order, and return `batch` with the URIs of the copies."""
    ids, uris = batch["id"].to_pylist(), batch["uri"].to_pylist()

    def copy_image(index: int) -> str | InvalidInputError:
        try:
            content = read_image_bytes(uris[index])
            suffix = _detect_suffix(content)
        except InvalidInputError as error:
            return error
        stem = re.sub(
            r"[^\w-]+", "_", re.sub(r"\.[A-Za-z]\w*$", "", str(ids[index])), flags=re.ASCII
        )
        target = (
            directory / f"{index + 1:0{len(str(len(ids)))}}-{stem[-MAX_FILE_STEM_LENGTH:]}{suffix}"
        )
        target.write_bytes(content)
        return str(target)

    # Sorting by URI reads the images of one Parquet or tar file consecutively.
    indices = sorted(range(len(ids)), key=lambda index: uris[index] or "")
    errors = []
    with track_progress("Copying", len(indices), "images") as advance:
        for index, result in zip(
            indices, map_with_prefetch(copy_image, indices, get_core_count()), strict=True
        ):
            if isinstance(result, InvalidInputError):
                errors.append(f"{ids[index]!r}: {result}")
            else:
                uris[index] = result
            advance(1)
    if errors and len(errors) == len(ids):
        raise TiprayError(f"none of the images could be copied, such as {errors[0]}")
    if errors:
        logger.warning(f"Could not copy {len(errors):,} of the images, such as {errors[0]}.")
    return batch.drop_columns("uri").append_column("uri", pa.array(uris, pa.string()))


def _detect_suffix(content: bytes) -> str:
    """Return the suffix for `content`. An image in a Parquet or tar file may have no name."""
    try:
        image_format = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS).format
    except (OSError, Image.DecompressionBombError) as error:
        raise InvalidInputError("not an image in a format that tipray reads") from error
    return {"JPEG": ".jpg", "MPO": ".jpg", "JPEG2000": ".jp2"}.get(
        str(image_format), f".{image_format}".lower()
    )
