"""The figures of `evaluate` and `score`."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from siteadapt.adaptation.evaluation.metrics import METRICS
from siteadapt.adaptation.evaluation.results import EvaluationSummary
from siteadapt.adaptation.evaluation.rows import EvaluationRow
from siteadapt.adaptation.evaluation.score_table import ScoreTable, pair_scores
from siteadapt.adaptation.evaluation.summary import TRUE_NEGATIVE_SCORE, group_by
from siteadapt.adaptation.reports.formatting import ROLE_TITLES
from siteadapt.adaptation.reports.plots import (
    MAX_PANELS,
    AgreementPanel,
    CaptionedFigure,
    SeriesValues,
    describe_panel_limit,
    describe_point_limit,
    render_agreement_plot,
    render_heat_maps,
    render_paired_plot,
)

_PAIRED_PLOT, _HEAT_MAP, _AGREEMENT_PLOT = FIGURE_NAMES = (
    "figures/scores_by_site",
    "figures/model_by_site",
    "figures/bland_altman",
)
_MIN_CASE_COUNT = 3  # fewer have no quartiles or limits of agreement to show


def render_figures(
    rows: Sequence[EvaluationRow], summary: EvaluationSummary
) -> Iterator[CaptionedFigure]:
    """Yield the figures that `rows` have enough cases, models and sites for."""
    table = ScoreTable.from_rows(rows)
    if not rows or _count_scored_cases(table) < _MIN_CASE_COUNT:
        return
    metric = METRICS[summary.primary_metric]
    title, sites = metric.format_title(None), _compute_site_scores(table, metric.name)
    yield CaptionedFigure(
        _PAIRED_PLOT,
        f"{title} by site. A point is a case, and a box shows the median and the quartiles."
        + " A line joins the scores of one case." * (len(summary.models) > 1)
        + describe_point_limit(
            sum(len(scores) for site in sites.values() for scores in site.values())
        ),
        render_paired_plot(sites, title),
    )
    if len(summary.models) > 1 and len(sites) > 1:
        means = {
            (model, site): fmean(scores.values())
            for site, models in sites.items()
            for model, scores in models.items()
            if scores
        }
        files = render_heat_maps({"": means}, ("Model", "Site", f"Mean {metric.title}"))
        yield CaptionedFigure(_HEAT_MAP, f"Mean {metric.title} of each model at each site.", files)
    role = summary.volume_agreement[0].role
    role_table = table.split_by_role()[role]
    if _count_scored_cases(role_table) >= _MIN_CASE_COUNT:
        panels = _make_agreement_panels(role_table.list_rows(), summary, role)
        point_count = sum(
            len(pairs) for panel in panels[:MAX_PANELS] for pairs in panel.volumes.values()
        )
        yield CaptionedFigure(
            _AGREEMENT_PLOT,
            f"Bland–Altman plot of the volumes in {ROLE_TITLES[role].lower()}. The solid line is "
            "the bias, and the dashed lines are the 95% limits of agreement."
            + describe_panel_limit(len(panels))
            + describe_point_limit(point_count),
            render_agreement_plot(panels[:MAX_PANELS], len(summary.models)),
        )


def _count_scored_cases(table: ScoreTable) -> int:
    is_scored, _ = pair_scores(table.compute_case_means("dice"), TRUE_NEGATIVE_SCORE)
    return int(is_scored.sum())


def _compute_site_scores(table: ScoreTable, metric: str) -> Mapping[str, SeriesValues]:
    """Return each site's scores in its least exposed role, which is named unless it is unseen."""
    sites = {}
    for site, site_table in table.split_by("site").items():
        role, group = next(iter(site_table.split_by_role().items()))
        name = site if role == "unseen" else f"{site} ({ROLE_TITLES[role].lower()})"
        case_means = group.compute_case_means(metric)
        sites[name] = {model: group.name_cases(means) for model, means in case_means.items()}
    return sites


def _make_agreement_panels(
    rows: Sequence[EvaluationRow], summary: EvaluationSummary, role: str
) -> list[AgreementPanel]:
    # The total over sites comes last, and so replaces the sites' own entries.
    totals = {(a.label, a.unit, a.model): a for a in summary.volume_agreement if a.role == role}
    scored_rows = [row for row in rows if row.dice is not None]
    scored_rows.sort(key=lambda row: summary.labels.index(row.label))
    panels = []
    for key, members in group_by(scored_rows, lambda r: (r.label, r.volume_unit, r.model)).items():
        (label, unit, model), total = key, totals[key]
        volumes = {
            site: [(row.predicted_volume, row.reference_volume) for row in site_rows]
            for site, site_rows in group_by(members, lambda row: row.site).items()
        }
        limits = tuple(x for x in (total.lower_limit, total.upper_limit) if x is not None)
        structure = f"label {label}" if label.isdigit() else label
        title = model
        if len(summary.labels) > 1:
            title = f"{model}: {structure}" if len(summary.models) > 1 else structure
        panels.append(AgreementPanel(title, unit, volumes, total.bias, limits, (label, unit)))
    return panels
