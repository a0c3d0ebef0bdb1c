"""`siteadapt embed`"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from siteadapt.adaptation.embedding.features import add_dice_scores, encode_case
from siteadapt.adaptation.embedding.outputs import (
    build_embedding,
    list_embedding_paths,
    write_embedding_files,
)
from siteadapt.adaptation.embedding.points import Embedding, EncodedCase
from siteadapt.adaptation.embedding.projection import PROJECTION_FILE, project_cases
from siteadapt.adaptation.embedding.projector import list_projector_files, write_projector_files
from siteadapt.adaptation.embedding.separation import describe_separation
from siteadapt.adaptation.evaluation.references import check_references
from siteadapt.adaptation.quality.assessor import Assessor
from siteadapt.adaptation.reports.formatting import MIXING_CAUTION
from siteadapt.adaptation.reports.names import name_directories
from siteadapt.adaptation.reports.panels import render_thumbnail
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.checksums import read_dataset_signatures
from siteadapt.planner.data.discovery import DataSource, find_cases
from siteadapt.planner.data.loading import load_case
from siteadapt.planner.data.matching import describe_matching
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.model.matching import match_to_model
from siteadapt.planner.model.storage import compute_model_digest, load_model
from siteadapt.planner.runtime.atomic import write_atomically
from siteadapt.planner.runtime.case_store import CaseResultStore
from siteadapt.planner.runtime.documents import to_json
from siteadapt.planner.runtime.errors import InputError, collect_problems, raise_problems
from siteadapt.planner.runtime.progress import track_progress
from siteadapt.planner.runtime.text import escape_unprintable
from siteadapt.planner.runtime.workspace import lock_output_directory

logger = logging.getLogger(__name__)

_OPTION_CHOICES = {
    "--method": ("umap", "tsne", "pca"),
    "--colour": ("site", "dice"),
    "--points": ("auto", "case", "patch"),
}


def embed(
    models: Sequence[str | Path] | str | Path,
    data: DataSource,
    out: str | Path,
    *,
    sites: Sequence[str] | None = None,
    series: str | None = None,
    structures: Sequence[str] | None = None,
    rater: str | None = None,
    seed: int = 0,
    method: str = "umap",
    colour: str = "site",
    points: str = "auto",
    accept_predictions: bool = False,
    device: str = "auto",
) -> Embedding:
    """Project each model's encoder features, and write a table, a figure and a page to `out`.

    Labels are opened only to `colour` by "dice". With `accept_predictions`, they may be
    siteadapt's own unedited masks. An unreadable case raises InputError once the rest is written.
    """
    method = method.lower().replace("-", "")
    options = {"--method": method, "--colour": colour, "--points": points}
    for name, value in options.items():
        if value not in _OPTION_CHOICES[name]:
            raise InputError(name, f"is {value!r}", f"Use {', '.join(_OPTION_CHOICES[name])}")
    directories = name_directories(models)
    loaded_models = {name: load_model(directory) for name, directory in directories.items()}
    predictors = {name: Predictor([model], device) for name, model in loaded_models.items()}
    selection = Selection.from_options(series, structures, rater)
    dataset, with_dice = find_cases(data, sites, accept_predictions, selection), colour == "dice"
    # Each model may have another channel order and other label values.
    matched = {
        name: check_references(match_to_model(dataset, model, labels=model.labels))
        if with_dice
        else match_to_model(dataset, model)
        for name, model in loaded_models.items()
    }
    for warning in dict.fromkeys(item for cases in matched.values() for item in cases.warnings):
        logger.warning("%s", escape_unprintable(str(warning)))
    checksums = {name: compute_model_digest(path) for name, path in directories.items()}
    request = {
        "models": list(checksums.items()),
        "data": read_dataset_signatures(dataset, with_labels=with_dice),
        "seed": seed,
        **options,
        **describe_matching(*matched.values()),
    }
    projector_directory, projection_path = Path(out, "features"), Path(out, PROJECTION_FILE)
    paths = [projection_path, *list_embedding_paths(Path(out))]
    paths += list_projector_files(projector_directory, len(directories))
    with lock_output_directory(Path(out), "embed", request, paths) as workspace:
        store = CaseResultStore(workspace.scratch_directory, EncodedCase, ".features.json")
        assessors = {
            name: Assessor(model, predictors[name])
            for name, model in loaded_models.items()
            if with_dice
        }
        problems, thumbnails = list(dataset.problems), {}
        encoded: dict[str, dict[Case, EncodedCase]] = {name: {} for name in directories}
        for case_index, case in enumerate(track_progress(dataset.cases, "Encoding")):
            with collect_problems(problems):  # a case counts for all models or for none
                results, thumbnail = {}, ""
                for model_index, (name, model) in enumerate(loaded_models.items()):
                    loaded = load_case(matched[name].cases[case_index], with_label=with_dice)
                    thumbnail = thumbnail or render_thumbnail(loaded.image)
                    key, predictor = f"{case_index}-{model_index}", predictors[name]
                    if not (result := store.load(key)):
                        result = encode_case(loaded, predictor)
                        if with_dice:
                            labels = matched[name].labels
                            result = add_dice_scores(
                                result, loaded, model, predictor, assessors[name], labels
                            )
                        store.save(key, result)
                    role = model.get_scan_role(loaded.content_hash)
                    results[name] = replace(result, trained=role == "trained")
                thumbnails[case.site, case.name] = thumbnail
                for name, result in results.items():
                    encoded[name][case] = result
        if not thumbnails:
            raise_problems(problems)

        embedding, features = build_embedding(encoded, Path(out), seed, method, points)
        write_projector_files(workspace, projector_directory, embedding, features)
        write_embedding_files(workspace, embedding, thumbnails, list(map(str, problems)))
        content = to_json(project_cases(encoded, checksums))
        workspace.write_output(projection_path, partial(write_atomically, content=content))
    for name, accuracy in embedding.site_accuracy.items():
        separation = describe_separation(accuracy, embedding.site_distance[name])
        logger.info("%s: %s", name, ", ".join(separation))
    logger.info("%s", MIXING_CAUTION)
    raise_problems(problems, embedding)
    return embedding
