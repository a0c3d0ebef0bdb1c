"""Each command's result as text or as a JSON object.

A command that returns a dataclass needs no entry here. Its fields, except those with `repr=False`,
become the JSON keys, and its text is `str(result)` if the class defines `__str__`. A true
`has_alert` attribute gives the exit status of a drift alert. Non-empty `problems` give that of
partial success, as does `raise_problems(problems, partial_result)`.

The table modules import the commands' dependencies, so they are imported on use.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from siteadapt.cli.terminal import print_result, result_console, to_json_data

Arguments = Mapping[str, Any]


def show_result(command: str, result: Any, arguments: Arguments) -> None:
    """Print the `result` that `siteadapt.<command>(**arguments)` returned."""
    match command:
        case "check":
            from siteadapt.cli.check_table import show_check

            show_check(result, result_console)
        case "plan":
            from siteadapt.cli.plan_table import show_plan

            for stage in result:
                show_plan(stage, result_console)
        case "select":
            from siteadapt.cli.plan_table import show_selection

            show_selection(result, result_console)
            print_result(f"The model is in {arguments['out']}")
        case "evaluate" | "score" | "demo" | "pool_results":
            from siteadapt.cli.score_table import show_scores

            show_scores(result, result_console)
            if command == "demo":
                page_path = arguments["out"] / "embedding" / "embedding.html"
                print_result(f"These scans are synthetic. The UMAP is in {page_path}")
        case "study":
            from siteadapt.cli.study_table import show_jobs, show_study

            if result.summary is None:
                show_jobs(result, result_console)
            else:
                show_study(result.summary, result_console)
                print_result(f"Report: {arguments['out'] / 'report.html'}")
        case "describe_model":
            from siteadapt.cli.model_text import format_description

            for line in format_description(result):
                print_result(line)
        case "train_source" | "import_nnunet" | "merge_models":
            print_result(f"The model is in {result}")
        case "adapt":
            print_result(f"The adapted model is in {result}")
        case "export_nnunet":
            print_result(f"nnU-Net's model directory is {result}")
        case "export_model":
            print_result(f"The exported model is in {result}")
        case "predict":
            print_result(f"Masks in {arguments['out']}: {len(result)}")
        case "embed":
            print_result(f"Open {arguments['out'] / 'embedding.html'}")
        case "suggest":
            for case in result:
                print_result(case.name)
        case "download_encoder":
            print_result(f"The encoder is {result}")
        case "clear_cache":
            from siteadapt.planner.preprocessing.cache import get_cache_directory

            print_result(f"Freed {result / 2**20:.1f} MB in {get_cache_directory()}")
        case _:
            for line in _describe_result(result):
                print_result(line)


def make_result_document(command: str, result: Any, arguments: Arguments) -> dict[str, object]:
    """Return what --json prints: `out` if the command has it, and the command's own keys."""
    document: dict[str, object] = {"out": arguments["out"]} if "out" in arguments else {}
    match command:
        case "check":
            document |= {
                "sites": result.dataset.sites,
                "cases": len(result.dataset.cases),
                "subjects": result.subjects,
                "channels": result.dataset.channel_names,
                "structures": result.labels and result.labels.names,
                "warnings": list(map(str, result.warnings)),
            }
        case "plan":
            document["plans"] = result
        case "select":
            document["candidates"] = result
        case "evaluate" | "score" | "demo":
            document |= {"summary": result.summary, "report": result.report}
        case "pool_results":
            names = ("summary", "report", "models", "adaptations")
            document |= {name: getattr(result, name) for name in names}
        case "study":
            document |= {
                "jobs": [job.name for job in result.jobs],
                "pending_jobs": [job.name for job in result.pending_jobs],
                "summary": result.summary,
            }
        case "adapt":
            from siteadapt.adaptation.training.report import get_report_paths
            from siteadapt.planner.runtime.documents import read_json

            page_path, json_path = get_report_paths(result)
            if arguments["report"] and json_path.exists():  # under torchrun, rank zero writes it
                document |= read_json(json_path, "Move it away and repeat the command")
                document["report"] = page_path
        case "predict":
            document["masks"] = result
        case "embed":
            document |= {"method": result.method, "points": result.points}
        case "suggest":
            document["cases"] = [
                {"site": case.site, "case": case.name, "images": case.images} for case in result
            ]
        case "clear_cache":
            document["freed_bytes"] = result
        case "download_encoder":
            document["encoder"] = result
        case _ if is_dataclass(result):
            document |= _get_public_fields(result)
    return document


def _get_public_fields(result: Any) -> dict[str, object]:
    return {field.name: getattr(result, field.name) for field in fields(result) if field.repr}


def _describe_result(result: Any) -> list[str]:
    if not is_dataclass(result) or type(result).__str__ is not object.__str__:
        return str(result).split("\n")
    return [f"{name}: {item}" for name, item in to_json_data(_get_public_fields(result)).items()]
