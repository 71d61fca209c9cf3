"""The default precision against a plain float32 loop with Pillow's pixels."""

import io
import logging
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import numpy as np
import pyarrow.parquet as pq
import timm
import torch
from PIL import Image

import tipray
from benchmarks.support.directories import create_scratch_directory, get_data_path
from tipray.models.torch_settings import use_exact_float32


def measure_agreement(
    *, model: str = "resnet18.a1_in1k", splits: tuple[str, ...] = ("validation", "pool")
) -> None:
    """Print the share of equal predictions, and Gini's ATPF on both sides, on imagenet-val.

    tipray logs the share of rows that it recomputed.

    Parameters
    ----------
    model
        A timm model.
    splits
        The Parquet files to use.
    """
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tipray").setLevel(logging.INFO)
    paths = [get_data_path("imagenet-val", f"{split}.parquet") for split in splits]
    with create_scratch_directory() as directory:
        outputs = tipray.infer(paths, f"timm:{model}", out=directory / "outputs")
        logits = np.concatenate([batch.logits for batch in outputs.iter_batches()])
    table = pq.read_table(paths)
    expected = run_plain_loop(model, [image["bytes"] for image in table["image"].to_pylist()])
    labels = table["label"].to_numpy()
    atpfs = [
        tipray.score(tipray.Outputs(values), method="gini").evaluate(labels).atpf
        for values in (logits, expected)
    ]
    print(
        f"{model}: {np.sum(logits.argmax(1) == expected.argmax(1)):,} of {len(labels):,} equal; "
        f"ATPF {atpfs[0]:.2f} against {atpfs[1]:.2f}; "
        f"logits differ by at most {np.abs(logits - expected).max():.2g}"
    )


def run_plain_loop(model: str, contents: list[bytes]) -> np.ndarray:
    """Return the float32 logits of a timm model for encoded images."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    module = timm.create_model(model, pretrained=True).eval().to(device)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=module))

    def preprocess(batch):
        return torch.stack([transform(Image.open(io.BytesIO(one)).convert("RGB")) for one in batch])

    with use_exact_float32(), torch.inference_mode(), ThreadPoolExecutor() as threads:
        batches = threads.map(preprocess, batched(contents, 50, strict=False))
        return torch.cat([module(batch.to(device)) for batch in batches]).cpu().numpy()
