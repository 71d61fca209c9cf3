"""The plots of docs/replication.md."""

import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.replication.experiments import CURVE_FRACTIONS, PREVIEW_IMAGE_COUNT
from benchmarks.replication.results import Results
from benchmarks.replication.settings import Settings
from benchmarks.replication.subjects import ImageSubject

PLOT_DIRECTORY = "replication"
PLOTTED_METHODS = ("auto", "gini", "deepabstraction", "deepfpc", "dsa", "mlsa", "nlc", "random")
REDISTRIBUTABLE = ("fashion-mnist",)  # images of other data sets stay in the work directory


def _save_figure(figure: Figure, path: Path) -> None:
    """Save `figure` with a palette, which makes the file a third of the size."""
    figure.savefig(stream := io.BytesIO(), dpi=80)
    path.parent.mkdir(parents=True, exist_ok=True)
    palette = Image.open(stream).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)
    palette.save(path, optimize=True)


def draw_extremes(subject: ImageSubject, results: Results) -> None:
    """Plot DeepFPC's highest and lowest ranked inputs, as the paper's Figure 6 does."""
    figure = Figure((11, 4.4), layout="constrained")
    strips = iter(figure.subplots(2 * len(subject.ranking_pools)))
    for pool in subject.ranking_pools:
        images, is_error = subject.build_images(pool), subject.get_error_mask(pool)
        ends = np.array(results.get_values("ends", (subject.name, pool), "deepfpc")[0])
        for name, rows in {
            "highest": ends[:PREVIEW_IMAGE_COUNT],
            "lowest": ends[PREVIEW_IMAGE_COUNT:],
        }.items():
            strip = np.hstack(
                [np.asarray(image) for image, _ in images.take(rows).iter_pil_images()]
            )
            axes = next(strips)
            axes.imshow(strip, cmap="gray", vmin=0, vmax=255)
            centers = (np.arange(len(rows)) + 0.5) * images.side
            axes.set_xticks(centers, np.where(is_error[rows], "wrong", "right"))
            axes.set(yticks=[], ylabel=f"{pool},\n{name}")
    name = f"extremes-{subject.directory.parent.name}.png"
    is_public = subject.data_set in REDISTRIBUTABLE
    _save_figure(
        figure, (subject.settings.out / PLOT_DIRECTORY if is_public else subject.directory) / name
    )


def draw_all(results: Results, settings: Settings) -> None:
    _save_figure(_draw_error_curves(results), settings.out / PLOT_DIRECTORY / "errors-found.png")
    _save_figure(
        _draw_similarities(results), settings.out / PLOT_DIRECTORY / "class-similarity.png"
    )


def _draw_error_curves(results: Results) -> Figure:
    columns = results.get_columns("found", saved=False) or results.get_columns("found")
    figure = Figure((3 * len(columns) + 1.6, 3.4), layout="constrained")
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for axes, column in zip(panels, columns, strict=True):
        for index, method in enumerate(PLOTTED_METHODS):
            if results.get_values("found", column, method):
                error_counts = results.compute_mean("found", column, method)
                axes.plot(
                    100 * CURVE_FRACTIONS,
                    100 * error_counts / error_counts[-1],
                    f"C{index}",
                    label=method,
                )
        axes.set(title="\n".join(column), xlabel="% of the pool inspected")
    panels[0].set_ylabel("% of the errors found")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def _draw_similarities(results: Results) -> Figure:
    columns = results.get_columns("similarity", saved=False) or results.get_columns("similarity")
    figure = Figure((3.4 * len(columns) + 0.6, 3.3), layout="constrained")
    panels = figure.subplots(1, len(columns), squeeze=False)[0]
    for axes, column in zip(panels, columns, strict=True):
        matrix = results.compute_mean("similarity", column, "matrix")
        heat_map = axes.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1)
        axes.set(title=column[0], xlabel="predicted class")
    figure.colorbar(heat_map, ax=panels, label="mean cosine")
    return figure
