"""Reducing feature vectors to 2D, by UMAP (McInnes et al. 2018), t-SNE or PCA."""

import io
import logging
import os
import subprocess
import sys
from collections.abc import Hashable, Sequence

import numpy as np

from siteadapt.adaptation.embedding import umap_process
from siteadapt.planner.io.scan import Array

logger = logging.getLogger(__name__)

_MIN_UMAP_POINTS = 5
# Numba takes most of a minute to compile UMAP on first use. Without JIT, a point takes 40 ms.
_MAX_POINTS_WITHOUT_JIT = 400


def compute_layouts(
    panels: Sequence[Array], seed: int, method: str = "umap"
) -> tuple[str, list[Array]]:
    """Return the method's name, and x and y for each row of each (point, feature) array."""
    panels = [_standardise_features(features) for features in panels]
    min_unique_count = min(len(np.unique(features, axis=0)) for features in panels)
    if method == "pca" or min_unique_count < _MIN_UMAP_POINTS:
        return "PCA", [_run_pca(features) for features in panels]
    if method == "tsne":
        return "t-SNE", [_run_tsne(features, seed) for features in panels]
    return "UMAP", _run_umap(panels, seed)


def align_layouts(layouts: Sequence[Array], cases: Sequence[Sequence[Hashable]]) -> list[Array]:
    """Move, rotate, mirror and scale each layout so that its cases lie nearest to the first one's.

    `cases` has the case of each point, in the same order of cases for all layouts.
    """
    from scipy.linalg import orthogonal_procrustes

    def compute_case_means(layout: Array, point_cases: Sequence[Hashable]) -> Array:
        indices = {case: index for index, case in enumerate(dict.fromkeys(point_cases))}
        groups = [indices[case] for case in point_cases]
        sums = np.column_stack([np.bincount(groups, values) for values in layout.T])
        return np.asarray(sums / np.bincount(groups)[:, None])

    origin = layouts[0].mean(axis=0)
    first, *others = (layout - layout.mean(axis=0) for layout in layouts)
    target, aligned = compute_case_means(first, cases[0]), [layouts[0]]
    for layout, point_cases in zip(others, cases[1:], strict=True):
        rotation, _ = orthogonal_procrustes(compute_case_means(layout, point_cases), target)
        aligned.append(origin + layout @ rotation * (first.std() / (layout.std() or 1)))
    return aligned


def _standardise_features(features: Array) -> Array:
    std = features.std(axis=0)
    return ((features - features.mean(axis=0)) / np.where(std > 0, std, 1)).astype(np.float32)


def _run_pca(features: Array) -> Array:
    left_vectors, singular_values, _ = np.linalg.svd(features, full_matrices=False)
    return np.pad(left_vectors * singular_values, ((0, 0), (0, 1)))[:, :2]


def _run_tsne(features: Array, seed: int) -> Array:
    from sklearn.manifold import TSNE

    perplexity = min(30, len(features) / 4)
    return TSNE(perplexity=perplexity, random_state=seed % 2**32).fit_transform(features)


def _run_umap(panels: Sequence[Array], seed: int) -> list[Array]:
    """Run UMAP in a subprocess, since NUMBA_DISABLE_JIT applies to a whole process."""
    disable_jit = sum(map(len, panels)) <= _MAX_POINTS_WITHOUT_JIT
    notice = "" if disable_jit else " The first time, compiling it takes about a minute."
    logger.info("Laying out the points with UMAP.%s", notice)
    request = io.BytesIO()
    np.savez(request, *panels)
    process = subprocess.run(
        [sys.executable, "-P", umap_process.__file__, str(seed % 2**32)],
        input=request.getvalue(),
        capture_output=True,
        env={**os.environ, "NUMBA_DISABLE_JIT": str(int(disable_jit))},
    )
    if process.returncode:
        raise RuntimeError(f"UMAP failed:\n{process.stderr.decode(errors='replace')}")
    return list(np.load(io.BytesIO(process.stdout)).values())
