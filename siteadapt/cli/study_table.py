"""A study's jobs and results in the terminal."""

from rich.console import Console

from siteadapt.adaptation.studies.report import StudySummary
from siteadapt.adaptation.studies.tables import make_overall_table
from siteadapt.cli.score_table import show_table
from siteadapt.commands.study import StudyResult

_REPORT_ONLY_COLUMNS = ("95% interval", "Worst at source")  # so that the rest fits 80 columns


def show_jobs(result: StudyResult, console: Console) -> None:
    for job in result.jobs:
        unit = "minutes" if "minutes" in job.options else "steps"
        status = f"{job.options[unit]:g} {unit}" if job in result.pending_jobs else "finished"
        console.print(f"{status:>12}  {job.name}", soft_wrap=True)
    minutes, steps = (
        sum(job.options.get(unit, 0) for job in result.pending_jobs)
        for unit in ("minutes", "steps")
    )
    totals = []
    if minutes:
        totals.append(f"{minutes:g} minutes ({minutes / 60:.1f} hours)")
    if steps:
        totals.append(f"{steps:,} steps")
    work = f": {' and '.join(totals)} in all, plus scoring" if totals else ""
    console.print(
        f"{len(result.pending_jobs)} of {len(result.jobs)} jobs to do{work}.", soft_wrap=True
    )


def show_study(summary: StudySummary, console: Console) -> None:
    show_table(make_overall_table(summary.overall, summary.metric), console, _REPORT_ONLY_COLUMNS)
