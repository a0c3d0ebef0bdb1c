"""The help texts of the command line, and the flags that differ from a parameter's name."""

from typing import NamedTuple


class ParameterHelp(NamedTuple):
    """A parameter without a default or a `flag` is positional; the others are options."""

    text: str = ""
    flag: str | None = None
    metavar: str | None = None


PROGRAM_HELP = "Medical image segmentation under domain shift between hospitals."

# In the order of `siteadapt --help`. Each key is a function of the public API.
COMMAND_HELP = {
    "demo": "Run the whole workflow on synthetic scans, in about 3 minutes.",
    "check": "Read every file, and list all problems at once.",
    "plan": "Show what training would choose, and why.",
    "train_source": "Train a model on labelled scans.",
    "adapt": "Adapt a model to another site, from unlabelled scans.",
    "predict": "Write a mask for each scan.",
    "evaluate": "Score models side by side, per site and per case.",
    "score": "Score masks that exist already.",
    "embed": "Plot each model's encoder features by site.",
    "suggest": "Print the scans that are most worth labelling.",
    "monitor_drift": "Test whether each site's new scans differ from its earlier ones.",
    "select": "Cross-validate the configurations, and keep the best.",
    "study": "Compare methods with their controls, across sites and seeds.",
    "describe_model": "Show a model's inputs, structures and lineage.",
    "merge_models": "Average models that were adapted from one parent.",
    "export_results": "Write a site's results to one file that holds no patient's name.",
    "pool_results": "Make the tables and figures of all sites from their exported files.",
    "import_nnunet": "Convert an nnU-Net results directory to a model.",
    "export_nnunet": "Write a directory that nnU-Net predicts with.",
    "export_model": "Write a model that ONNX Runtime or MONAI runs without siteadapt.",
    "download_encoder": "Fetch the pretrained encoder, for a machine without internet.",
    "clear_cache": "Delete the preprocessed copies of scans.",
}

_DATA = "A site, a directory of sites or images, an image, an nnU-Net data set or a CSV manifest."
_DATA_OPTION = ParameterHelp(_DATA, "--data")
_NEW_MODEL = ParameterHelp("The directory for the new model.", "--out")

# A key is a parameter's name, or "command.parameter" where one command differs.
_PARAMETER_HELP: dict[str, str | ParameterHelp] = {
    "accept_drift": "Close the open alerts. The next new scans become the baseline.",
    "accept_predictions": "Accept siteadapt's unedited masks as labels.",
    "as_site": ParameterHelp("The site of all of DATA, whatever its name.", metavar="NAME"),
    "audit": ParameterHelp("Pick K random scans per site, to measure the model.", metavar="K"),
    "colour": "site, or dice: measured where there are labels, and estimated.",
    "config": "2d, 3d_fullres, 3d_lowres or 3d_cascade_fullres.",
    "data": _DATA,
    "device": "auto, cpu, cuda or cuda:N.",
    "download_encoder.to": ParameterHelp("Also copy it into this directory.", metavar="DIR"),
    "dry_run": "Only list the jobs and their time.",
    "figures": "Draw the figures, as SVG, PDF and PNG.",
    "file": "A TOML file of sites, methods, budgets and seeds.",
    "fold": "Leave out this fold of five, from 0.",
    "folder": "The nnU-Net directory that holds plans.json and the folds.",
    "folds": ParameterHelp("Use only these folds.", metavar="0,1"),
    "from_model": ParameterHelp(
        "Continue from this model. DATA may add classes.", "--from", "MODEL"
    ),
    "gpu_memory": ParameterHelp("Plan for a GPU of this size.", metavar="GB"),
    "labels": "A directory of reference masks, or labelled data.",
    "like_nnunet": "Use nnU-Net's settings, not ours.",
    "method": "mean-teacher, a baseline (perone, dann, histogram, ema-only) or a plugin's method.",
    "minutes": "Wall time for the whole command.",
    "mirror": "Average over mirrored images (test-time augmentation).",
    "model": "A model directory.",
    "models": "One or more model directories.",
    "n": ParameterHelp("The number of scans.", "-n", "K"),
    "network": ParameterHelp(
        "segresnet, dynunet, swinunetr or a plugin's network, instead of the U-Net.", metavar="NAME"
    ),
    "note": ParameterHelp("Store this text in the model's lineage.", metavar="TEXT"),
    "out": ParameterHelp("The output directory. No edit is overwritten.", "--out"),
    "plan": "A saved plan: ours, or nnU-Net's.",
    "points": "case, patch, or auto: patches below 40 cases.",
    "predictions": "A directory of masks, or several directories to compare.",
    "preset": "A residual encoder: M, L or XL.",
    "probabilities": "Also write probability maps, as .npz files.",
    "quality": "Estimate each mask's Dice, in quality.csv, and show the masks in review.html.",
    "rater": ParameterHelp("Use this rater's labels, not the majority.", metavar="NAME"),
    "report": "Write a report beside the new model.",
    "seed": "With --steps, the same seed gives the same weights.",
    "series": ParameterHelp("Use the series whose description or name matches.", metavar="REGEX"),
    "settings": ParameterHelp("A setting of the method; may be repeated.", "--set", "NAME=VALUE"),
    "site_name": ParameterHelp(
        "Store the site's name in the model. For several: SITE=NAME,SITE=NAME.",
        metavar="NAME",
    ),
    "sites": ParameterHelp("Use only these sites.", metavar="A,B"),
    "source": "The labelled scans that trained the model.",
    "source_free": "Adapt without the source scans.",
    "state": ParameterHelp("The directory of the baselines and results.", "--state", "DIR"),
    "steps": "Steps for each network, instead of --minutes.",
    "structures": ParameterHelp(
        "Use only these structures of the labels. NAME=ALIAS|ALIAS adds spellings.", metavar="A,B"
    ),
    "target": _DATA,
    "task": "semantic, or instance for an id per object. Needed where labels could be either.",
    "tolerance": ParameterHelp("Of the area-weighted surface Dice, in mm or pixels.", metavar="MM"),
    "uncertainty": "As --quality, with an uncertainty map for each scan.",
    "use_labels": "Also use TARGET's labels.",
    "with_models": ParameterHelp("Average with this model; may be repeated.", "--with", "MODEL"),
    "workers": "The number of jobs that run at a time.",
    "adapt.out": _NEW_MODEL,
    "adapt.sites": ParameterHelp("Use only these sites of TARGET.", metavar="A,B"),
    "demo.out": "The output directory.",
    "embed.data": _DATA_OPTION,
    "embed.method": "umap, tsne or pca.",
    "embed.seed": "The seed of the layout.",
    "evaluate.data": _DATA_OPTION,
    "export_model.to": ParameterHelp("onnx, or monai for a bundle.", "--to", "FORMAT"),
    "export_results.aggregate_only": "Omit the rows per case, and groups below five subjects.",
    "export_results.out": ParameterHelp("The new file, which is JSON.", "--out", "FILE"),
    "export_results.results": "The --out of evaluate, score, embed or adapt; one or more.",
    "export_results.site_name": ParameterHelp(
        "Export all results as one site of this name, or rename with SITE=NAME,SITE=NAME.",
        metavar="NAME",
    ),
    "import_nnunet.orientation": ParameterHelp("Of its training files.", metavar="RAS"),
    "import_nnunet.structures": ParameterHelp("Keep only these classes.", metavar="A,B"),
    "import_nnunet.out": _NEW_MODEL,
    "import_nnunet.source": "Its training data, for their orientation.",
    "merge_models.models": "Two or more models that `adapt` made from one model.",
    "merge_models.out": _NEW_MODEL,
    "plan.out": "Save the plan in this JSON file.",
    "pool_results.files": "The files of export-results.",
    "pool_results.models": ParameterHelp(
        "Name the model with this directory's checksum; may be repeated.", "--model", "MODEL"
    ),
    "pool_results.shared_models": "Leave out the models that some file lacks.",
    "pool_results.umap": "Draw the UMAP of the features that the files have from embed.",
    "predict.format": "dicom-seg, rtstruct, seg-nrrd or per-structure, instead of a label map.",
    "predict.keep_largest": "Keep only the largest component of each structure.",
    "predict.out": ParameterHelp("The output directory, or one scan's mask file.", "--out"),
    "predict.structures": ParameterHelp("Write only these structures.", metavar="A,B"),
    "select.out": _NEW_MODEL,
    "study.data": "The directory of the collections, if not the study file's own.",
    "study.out": ParameterHelp("The study's directory. Finished jobs are not repeated.", "--out"),
    "suggest.out": "A directory for draft masks and a manifest.",
    "train_source.out": _NEW_MODEL,
}


def get_parameter_help(command: str, parameter: str) -> ParameterHelp:
    entry = _PARAMETER_HELP.get(f"{command}.{parameter}") or _PARAMETER_HELP.get(parameter, "")
    return ParameterHelp(entry) if isinstance(entry, str) else entry
