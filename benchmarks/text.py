"""Text models: speed and agreement against transformers, and the gain from a second opinion."""

import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from cyclopts import App, Parameter

import tipray
from benchmarks.support.directories import (
    create_scratch_directory,
    get_data_path,
    get_work_directory,
)
from benchmarks.support.timing import time_command, time_tipray

app = App(name="text")

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
POOL_NAMES = ("clean", "shift-amazon", "shift-imdb")


def read_texts(text_count: int, pool_names: tuple[str, ...]) -> pd.DataFrame:
    """Return `text_count` texts of the pools, shuffled. They repeat only if there are too few."""
    frame = pd.concat(pd.read_csv(get_data_path("sentiment", f"{name}.csv")) for name in pool_names)
    indices = np.random.default_rng(0).permutation(max(text_count, len(frame)))[:text_count]
    return frame.iloc[indices % len(frame)][["text"]]


@app.command(name="speed")
def compare_speed(*, text_count: int = 20_000, pools: tuple[str, ...] = POOL_NAMES) -> None:
    """Time `tipray score` and ``pipeline(..., batch_size=32)``, each as a whole process.

    Parameters
    ----------
    text_count
        The number of texts.
    pools
        The files of the sentiment directory that they are drawn from.
    """
    with create_scratch_directory() as directory:
        pool, predictions_file = directory / "pool.csv", directory / "pipeline.npy"
        read_texts(text_count, pools).to_csv(pool, index=False)
        ours = time_tipray("score", pool, "--model", f"hf:{MODEL}", "--out", directory / "run")
        command = sys.executable, "-m", "benchmarks", "text", "pipeline", pool, predictions_file
        theirs = time_command(*command)
        predictions = tipray.Run.open(directory / "run").ranking().sort_by("row")["prediction"]
        equal_count = np.sum(predictions.to_numpy() == np.load(predictions_file))
    for name, usage in {"tipray score": ours, "pipeline": theirs}.items():
        print(f"{name}: {usage.seconds:.1f} s, {usage.cpu_seconds:.1f} CPU seconds")
    print(
        f"{theirs.seconds / ours.seconds:.2f}x; {equal_count:,} of {text_count:,} predictions equal"
    )


@app.command(name="pipeline", show=False)
def run_pipeline(pool: Path, predictions_file: Path) -> None:
    from transformers import pipeline

    classifier = pipeline("text-classification", MODEL)
    results = classifier(pd.read_csv(pool)["text"].tolist(), batch_size=32, truncation=True)
    indices = classifier.model.config.label2id
    np.save(predictions_file, [indices[result["label"]] for result in results])


@app.command(name="agreement")
def measure_agreement(*, text_count: int = 1000) -> None:
    """Compare the logits with those of a plain transformers loop, one text at a time."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    frame = read_texts(text_count, POOL_NAMES)
    with create_scratch_directory() as directory:
        pool = tipray.infer(frame, f"hf:{MODEL}", out=directory / "outputs")
        logits = pool.take(np.arange(text_count)).logits
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    module = AutoModelForSequenceClassification.from_pretrained(MODEL)
    with torch.inference_mode():
        batches = (tokenizer(text, truncation=True, return_tensors="pt") for text in frame["text"])
        expected = torch.cat([module(**tokens).logits for tokens in batches]).numpy()
    equal_count = np.sum(logits.argmax(1) == expected.argmax(1))
    print(
        f"{equal_count:,} of {text_count:,} predictions equal; "
        f"logits differ by at most {np.abs(logits - expected).max():.1e}"
    )


@app.command(name="quality")
def measure_quality(
    *,
    second_opinion: str = "hf:intfloat/e5-small-v2",
    pools: tuple[str, ...] = POOL_NAMES,
    text_count: Annotated[int | None, Parameter(help="Use only each pool's first texts.")] = None,
) -> None:
    """Print the ATPF of Gini and of `auto` with `second_opinion`. Outputs are kept in --work."""
    evidence = tipray.Evidence(second_opinion=second_opinion)

    def infer(name: str, limit: int | None) -> Path:
        out = get_work_directory("text", Path(second_opinion).name) / f"{name}-{limit or 'all'}"
        data = get_data_path("sentiment", f"{name}.csv")
        tipray.infer(data, f"hf:{MODEL}", out=out, update=True, limit=limit, evidence=evidence)
        return out

    monitor = tipray.fit(validation=infer("validation", None))
    print("| pool | texts | errors | Gini | auto | gain |\n|---|--:|--:|--:|--:|--:|")
    for name in pools:
        outputs = infer(name, text_count)
        gini, auto = (
            tipray.score(outputs, monitor, method=method).evaluate(outputs)
            for method in ("gini", "auto")
        )
        figures = f"{gini.atpf:.1f} | {auto.atpf:.1f} | {auto.atpf - gini.atpf:+.1f}"
        print(f"| {name} | {gini.labelled:,} | {gini.errors} | {figures} |", flush=True)
