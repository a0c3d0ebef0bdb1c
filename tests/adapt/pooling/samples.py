"""Results of `evaluate` with generated scores, which need neither scans nor models."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest

import siteadapt
from siteadapt.adaptation.evaluation.case_table import write_case_table
from siteadapt.adaptation.evaluation.model_identity import AdaptationStep, ModelIdentity
from siteadapt.adaptation.evaluation.rows import VoxelSize, make_row
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.labels import Labels, Structure
from siteadapt.planner.metrics.structures import score_structures

SOURCE, OTHER = ModelIdentity("a" * 32), ModelIdentity("b" * 32)
MODELS = {"model-aaaaaaaa": SOURCE, "model-bbbbbbbb": OTHER}

_LABELS = Labels((Structure("liver", (1,), 1),))
(_SCORES,) = score_structures(*np.array([[[[1, 0]]]] * 2, np.uint8), _LABELS, (1, 1, 1))
_VOXEL_SIZE = VoxelSize("mm", 0.001, "mL")


def make_adapted(digit, method="mean-teacher"):
    return ModelIdentity(digit * 32, SOURCE.checksum, (AdaptationStep(method, False),))


def make_site_rows(site, subject_count=6, models=MODELS, labels=("liver",), seed=None, **cells):
    """Return random scores. The first subject has three scans, and lesion scores have ties."""
    rng = np.random.default_rng(list(site.encode()) if seed is None else seed)
    subjects = [0, 0, *range(subject_count)]
    return [
        replace(
            make_row(
                model,
                Case(site, f"scan{index}", (), None, f"{site}/person{subject}"),
                "unseen",
                replace(_SCORES, name=label),
                voxel_size=_VOXEL_SIZE,
                has_prediction=True,
            ),
            dice=rng.uniform(),
            recall=rng.uniform(),
            hd95=rng.lognormal(),
            volume_error=rng.normal(),
            lesion_f1=int(rng.integers(4)) / 3,
            **cells,
        )
        for model in models
        for index, subject in enumerate(subjects)
        for label in labels
    ]


def write_results(directory, rows, models=MODELS, **summary):
    """`models` has identities by name, which are None for the masks of `score`."""
    write_case_table(directory / "cases.csv", list(rows[0].to_dict()), rows)
    document = {
        **dict.fromkeys(("headline", "figures", "notes", "problems", "estimates"), ()),
        "models": list(models),
        "labels": list(dict.fromkeys(row.label for row in rows)),
        "model_identities": {name: asdict(item) for name, item in models.items() if item},
    }
    (directory / "summary.json").write_text(json.dumps(document | summary))
    return directory


def export_rows(directory, rows, models=MODELS, name=None, **options):
    name = name or rows[0].site
    results = write_results(directory / f"results-{name}", rows, models)
    return siteadapt.export_results(results, directory / f"{name}.json", **options).out


def export_site(directory, site, models=MODELS, aggregate_only=False, **options):
    rows = make_site_rows(site, models=models, **options)
    return export_rows(directory, rows, models, aggregate_only=aggregate_only)


def pool_tables(paths, **options):
    return siteadapt.pool_results(paths, paths[0].parent / "pooled", figures=False, **options)


def assert_refused(paths, path, message):
    """Assert that `path` alone is refused, and that nothing is written."""
    with pytest.raises(siteadapt.InputError, match=message) as raised:
        pool_tables(paths)
    assert {problem.subject for problem in raised.value.problems} == {str(path)}
    assert not (paths[0].parent / "pooled").exists()
