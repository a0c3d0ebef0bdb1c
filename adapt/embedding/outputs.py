"""Building an embedding and writing its files, for `embed` and `pool-results`."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path

import numpy as np

from siteadapt.adaptation.embedding.drawing import render_embedding_figure, write_embedding_page
from siteadapt.adaptation.embedding.layout import align_layouts, compute_layouts
from siteadapt.adaptation.embedding.points import (
    POINT_COLUMNS,
    Embedding,
    EmbeddingPoint,
    EncodedCase,
    select_case_vectors,
)
from siteadapt.adaptation.embedding.separation import compute_site_accuracy, compute_site_distance
from siteadapt.adaptation.reports.figures import list_figure_paths, save_figure
from siteadapt.planner.data.case import Case
from siteadapt.planner.io.scan import Array
from siteadapt.planner.runtime.csv_files import write_csv
from siteadapt.planner.runtime.workspace import Workspace

_NAME = "embedding"


def list_embedding_paths(directory: Path) -> list[Path]:
    paths = [directory / f"{_NAME}.{suffix}" for suffix in ("csv", "html")]
    return paths + list_figure_paths(directory, _NAME)


def build_embedding(
    encoded: Mapping[str, Mapping[Case, EncodedCase]],
    directory: Path,
    seed: int = 0,
    method: str = "umap",
    points: str = "auto",
) -> tuple[Embedding, dict[str, Array]]:
    """Return the embedding, and each model's features with a row for each of its points.

    `encoded` is by model, and has the same cases in the same order for each.
    """
    vectors = {
        model: {
            (case, patch): vector
            for case, result in results.items()
            for patch, vector in select_case_vectors(result.features, len(results), points).items()
        }
        for model, results in encoded.items()
    }
    features = {model: np.stack(list(own.values())) for model, own in vectors.items()}
    actual_method, layouts = compute_layouts(list(features.values()), seed, method)
    layouts = align_layouts(layouts, [[case for case, _ in own] for own in vectors.values()])
    embedded_points = []
    for model, layout in zip(encoded, layouts, strict=True):
        for (case, patch), (x, y) in zip(vectors[model], layout.tolist(), strict=True):
            result = encoded[model][case]
            details = result.dice, result.estimated_dice, result.trained
            embedded_points.append(
                EmbeddingPoint(model, case.site, case.name, patch, x, y, *details)
            )
    case_vectors = {
        model: {case: result.features.mean(axis=0) for case, result in results.items()}
        for model, results in encoded.items()
    }
    embedding = Embedding(
        tuple(embedded_points),
        actual_method,
        {model: compute_site_accuracy(own) for model, own in case_vectors.items()},
        directory / f"{_NAME}.png",
        directory / f"{_NAME}.html",
        {model: compute_site_distance(own) for model, own in case_vectors.items()},
    )
    return embedding, features


def write_embedding_files(
    workspace: Workspace,
    embedding: Embedding,
    thumbnails: Mapping[tuple[str, str], str],
    problems: Sequence[str],
) -> None:
    """Write the table, the figure and the page. `thumbnails` is by site and case, or empty."""
    write_table = partial(write_csv, columns=POINT_COLUMNS, rows=map(astuple, embedding.points))
    workspace.write_output(workspace.directory / f"{_NAME}.csv", write_table)
    save_figure(workspace, _NAME, render_embedding_figure(embedding))
    write_page = partial(
        write_embedding_page, embedding=embedding, thumbnails=thumbnails, problems=problems
    )
    workspace.write_output(embedding.page_path, write_page)
