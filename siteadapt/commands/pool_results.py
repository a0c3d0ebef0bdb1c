"""`siteadapt pool-results`"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from siteadapt.adaptation.embedding.outputs import (
    build_embedding,
    list_embedding_paths,
    write_embedding_files,
)
from siteadapt.adaptation.evaluation.figures import render_figures
from siteadapt.adaptation.evaluation.methods import describe_model
from siteadapt.adaptation.evaluation.outputs import (
    ESTIMATES_FILE,
    REPORT_FILE,
    list_result_paths,
    write_report,
    write_result_files,
)
from siteadapt.adaptation.pooling.embedding import collect_features
from siteadapt.adaptation.pooling.forest import FOREST_PLOT, render_forest_plot
from siteadapt.adaptation.pooling.pooling import (
    ESTIMATE_COLUMNS,
    Pool,
    PooledAdaptation,
    PooledModel,
    PooledResults,
)
from siteadapt.adaptation.reports.figures import list_figure_paths
from siteadapt.adaptation.reports.names import name_directories
from siteadapt.adaptation.reports.tables import write_records
from siteadapt.planner.model.storage import compute_model_digest, load_model
from siteadapt.planner.runtime.csv_files import write_csv
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.hashing import compute_checksum
from siteadapt.planner.runtime.text import escape_unprintable
from siteadapt.planner.runtime.workspace import Workspace, lock_output_directory

logger = logging.getLogger(__name__)

_MODELS_FILE, _ADAPTATIONS_FILE = "models.csv", "adaptations.csv"


def pool_results(
    files: Sequence[str | Path] | str | Path,
    out: str | Path,
    *,
    models: Sequence[str | Path] | str | Path | None = None,
    shared_models: bool = False,
    umap: bool = True,
    figures: bool = True,
) -> PooledResults:
    """Pool the `files` of `export_results`, and write the outputs of `evaluate` to `out`.

    The files hold checksums only, so `models` are directories that give the models their names.
    With `shared_models`, a model that some file lacks is left out. A duplicate, damaged or
    mismatched file raises InputError, and nothing is written.
    """
    out = Path(out)
    paths = [Path(files)] if isinstance(files, str | Path) else list(map(Path, files))
    if not paths:
        raise InputError("FILES", "none is given", "Name the files that export-results wrote")
    directories = name_directories(models) if models else {}
    names, descriptions = _read_models(directories)
    pool = Pool(paths, names, shared_models)
    for checksum, name in names.items():
        if checksum not in pool.list_checksums():
            cause = f"has the checksum {checksum}, which is in none of the files"
            raise InputError(directories[name], cause, "Give the model that the sites received")

    request = {
        "files": sorted(map(compute_checksum, paths)),
        "--model": names,
        "--shared-models": shared_models,
    }
    output_paths = [out / name for name in (ESTIMATES_FILE, _MODELS_FILE, _ADAPTATIONS_FILE)]
    output_paths += list_result_paths(out, True) + list_embedding_paths(out)
    output_paths += list_figure_paths(out, FOREST_PLOT)
    with lock_output_directory(out, "pool-results", request, output_paths) as workspace:
        rows = tuple(pool.list_rows())
        case_summary = pool.summarise_cases(rows)
        summary = pool.complete_summary(case_summary, rows, descriptions)
        embedding = None
        if umap:
            encoded, notes = collect_features([item.site for item in pool.sites], names)
            summary = replace(summary, notes=(*summary.notes, *notes))
            if encoded:
                embedding, _ = build_embedding(encoded, out)
                write_embedding_files(workspace, embedding, {}, notes)
        results = PooledResults(
            rows, summary, out / REPORT_FILE, pool.list_models(), pool.list_adaptations(), embedding
        )
        plots = []
        if figures:
            plots = [*filter(None, [render_forest_plot(summary)])]
            plots += render_figures(rows, case_summary)
        write_result_files(workspace, results, plots, bool(summary.objects))
        _write_site_tables(workspace, results, pool.list_estimate_rows())
        content = {"adaptations": results.adaptations, "embedding": embedding}
        write_report(workspace, results, plots, "pooled.html.jinja", **content)
    for note in summary.notes:
        logger.warning("%s", escape_unprintable(note))
    return results


def _read_models(directories: dict[str, Path]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the models' names by checksum, and their descriptions by name."""
    return (
        {compute_model_digest(path): name for name, path in directories.items()},
        {
            name: describe_model(f"The model {name}", load_model(path, with_weights=False))
            for name, path in directories.items()
        },
    )


def _write_site_tables(
    workspace: Workspace, results: PooledResults, estimate_rows: Sequence[Sequence[object]]
) -> None:
    """Write the tables that have rows."""
    for name, record_type, records in (
        (_MODELS_FILE, PooledModel, results.models),
        (_ADAPTATIONS_FILE, PooledAdaptation, results.adaptations),
    ):
        if records:
            write = partial(write_records, record_type=record_type, records=records)
            workspace.write_output(workspace.directory / name, write)
    if estimate_rows:
        write_estimates = partial(write_csv, columns=ESTIMATE_COLUMNS, rows=estimate_rows)
        workspace.write_output(workspace.directory / ESTIMATES_FILE, write_estimates)
