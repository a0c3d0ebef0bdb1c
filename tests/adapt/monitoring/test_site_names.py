from pathlib import Path

import pytest

from siteadapt.adaptation.monitoring.site_names import resolve_sites
from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.runtime.errors import InputError


def resolve_names(root, sites, monitored, is_listed=False):
    cases = tuple(Case(site, "a", (), None, "a", is_listed=is_listed) for site in sites)
    hashes = {site: {f"new {site}"} for site in sites}
    resolved = resolve_sites(Dataset(Path(root), cases), hashes, {n: {n} for n in monitored})
    return list(resolved.values())


@pytest.mark.parametrize(
    ("name", "monitored", "expected"),
    [
        ("week_02", ["week_01"], "week_01"),
        ("2027-02-01", ["north"], "north"),
        ("February", ["baseline"], "baseline"),
        ("b1", ["b0"], "b0"),
        ("007", ["north"], "north"),
        ("North", ["north", "south"], "north"),
        ("south_20270201", ["north", "south_20270101"], "south_20270101"),
        ("hospital_b_week2", ["hospital_a_week1"], "hospital_b_week2"),
        ("site2", ["site1"], "site2"),
        ("week_01", [], "week_01"),
        ("from_the_pacs", ["baseline"], "baseline"),
        ("after_upgrade", ["north"], "north"),
        ("tmp.x8Kq2ZpL", ["north"], "north"),
        ("7c9e6679-7425-40de-944b-e07fc1f90ae7", ["north"], "north"),
        ("site_a_other_coil", ["site_a", "site_b"], "site_a"),
        ("hospital_b", ["hospital"], "hospital_b"),
        ("hospital_b", ["baseline"], "hospital_b"),
        ("south", ["north"], "south"),
        ("UCL", ["BIDMC", "HK"], "UCL"),
        ("refuge_canon", ["refuge_zeiss"], "refuge_canon"),
    ],
)
def test_site_of_a_directory(name, monitored, expected):
    assert resolve_names(name, [name], monitored) == [expected]


@pytest.mark.parametrize(
    ("root", "sites", "monitored", "expected"),
    [
        ("north", ["week1", "week2"], [], ["north", "north"]),
        ("north", ["week1", "week2"], ["north", "south"], ["north", "north"]),
        ("/south/week2", ["week2"], ["north", "south"], ["south"]),
        ("/south/from_pacs", ["from_pacs"], ["north", "south"], ["south"]),
        ("week2", ["north", "south"], ["north"], ["north", "south"]),
        ("data", ["cohort1", "cohort2"], [], ["cohort1", "cohort2"]),
        ("data", ["fluo_256", "fluo_696"], ["fluo_256"], ["fluo_256", "fluo_696"]),
        ("data", ["a_jan", "b_jan", "b_feb"], [], ["a_jan", "b_jan", "b_jan"]),
    ],
)
def test_sites_of_subdirectories(root, sites, monitored, expected):
    assert resolve_names(root, sites, monitored) == expected


def test_manifest_names_are_used_as_they_are():
    assert resolve_names("data", ["1", "2027"], ["1"], is_listed=True) == ["1", "2027"]


@pytest.mark.parametrize(
    ("name", "monitored"),
    [("from_the_pacs", ["north"]), ("pacs_export", ["north"]), ("week2", ["north", "south"])],
)
def test_ambiguous_name_is_refused(name, monitored):
    with pytest.raises(InputError, match=r"may be a new site, or a batch of north.*--as-site"):
        resolve_names(name, [name], monitored)
