import openpyxl
import pytest

from siteadapt.planner.data import spreadsheets
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.discovery import find_cases
from siteadapt.planner.data.manifest import write_manifest
from tests.planner.data.samples import touch_files
from tests.planner.io.samples import expect_input_error


def read_manifest_text(directory, text, encoding="utf-8"):
    (directory / "list.csv").write_bytes(text.encode(encoding))
    return find_cases(directory / "list.csv")


@pytest.mark.parametrize(
    "text",
    [
        "site,case,image,label\nZürich,007,s/a.nii,\n",
        "\ufeffSite;CASE;Image;Label\r\nZürich;007;s\\a.nii;NA\r\n;;;\r\n",
        "Our scans, 2024\n\nimage\tcase\tsite\tage\ns/a.nii\t007\tZürich\t61",
        'sep=,\r Site name , Case ID, image_path\r"Zürich", "007", S\\A.NII \r# checked',
        "site,case,image\nZürich,007,s/a.nii\nsite,case,image\nZürich,007,s/a.nii\n",
    ],
)
def test_csv_dialects_parse_to_same_case(tmp_path, text):
    dataset = read_manifest_text(touch_files(tmp_path, "s/a.nii"), text)
    assert dataset.cases == (Case("Zürich", "007", (tmp_path / "s/a.nii",), None, "007"),)
    assert not dataset.problems


def test_excel_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("Scans")
    for row in (["Our scans"], [], ["Site", "Case", "Image", "Subject"], ["A", 7, "a.nii", "P1"]):
        sheet.append(row)
    workbook.save(tmp_path / "manifest.xlsx")
    assert find_cases(tmp_path).cases == (Case("A", "7", (tmp_path / "a.nii",), None, "p1"),)


def test_channel_order_ignores_row_order(tmp_path):
    rows = ["A,a,T2,a2.nii,", "A,a,ADC,a1.nii,m.nii", "A,b,adc,b1.nii,"]
    dataset = read_manifest_text(tmp_path, "\n".join(["site,case,channel,image,label", *rows]))
    a, b = dataset.cases
    assert [path.name for path in (*a.images, a.label)] == ["a1.nii", "a2.nii", "m.nii"]
    assert b.problems[0].cause == "lacks the channel t2"


def test_invalid_rows_report_line_number(tmp_path):
    dataset = read_manifest_text(tmp_path, "site,case,image\nA,a,1.nii\nA,a,2.nii\n,b,3.nii\n")
    assert "line 2, case a: is listed with more than one image" in str(dataset.cases[0].problems[0])
    assert "line 4: has no site" in str(dataset.problems[0])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hospital,case,image\nA,a,a.nii", "lacks the column site"),
        ("site,case,image,image\nA,a,a.nii,b.nii", "more than one column for image"),
        ("site,case,image\nBonn, Germany,a,a.nii", "line 2: has more cells"),
        ("site,case,image\n" + "A,a,a.nii\n" * 4, "limit of 3 rows"),
    ],
)
def test_ambiguous_or_oversized_table_is_refused(tmp_path, monkeypatch, text, cause):
    monkeypatch.setattr(spreadsheets, "MAX_MANIFEST_ROWS", 3)
    with expect_input_error(cause):
        read_manifest_text(tmp_path, text, "cp1252")


def read_subjects(directory, rows, columns="subject"):
    """Read a manifest with a case for each of `rows`, which hold the site and `columns`."""
    lines = [f"c{index},{index}.nii,{row}" for index, row in enumerate(rows)]
    return read_manifest_text(directory, "\n".join([f"case,image,site,{columns}", *lines]))


def list_label_problems(dataset):
    return sorted({str(problem) for case in dataset.cases for problem in case.label_problems})


@pytest.mark.parametrize("column", ["patient", "PatientID", "participant_id", "Patient No."])
def test_subject_column_aliases(tmp_path, column):
    dataset = read_subjects(tmp_path, ["A,x,7", "A,y,7", "A,z,8"], f"PatientName,{column}")
    assert [case.subject for case in dataset.cases] == ["7", "7", "8"]


def test_patient_column_of_booleans_is_ignored(tmp_path):
    dataset = read_subjects(tmp_path, ["A,yes", "A,yes", "A,no"], "patient")
    assert [case.subject for case in dataset.cases] == ["c0", "c1", "c2"]


@pytest.mark.parametrize("cell", ["", "n/a", "#N/A", "#REF!", "?", "P01.", "P 01", "P1"])
def test_missing_or_misspelt_subject_reports_line_number(tmp_path, cell):
    dataset = read_subjects(tmp_path, ["A,P01", "A,p01", f"A,{cell}", "A,P0-1", "A,P02"])
    (problem,) = list_label_problems(dataset)
    assert "line 4: has " in problem


@pytest.mark.parametrize("site", ["Zürich.", "zürich", "Zurich", "Zürich\0"])
def test_misspelt_site_reports_line_number(tmp_path, site):
    (problem,) = read_subjects(tmp_path, [f"{site},1", "Zürich,2", "Zürich,3"]).problems
    assert f"line 2: has the site {site!r}" in str(problem)


def test_unicode_forms_are_normalised(tmp_path):
    dataset = read_subjects(tmp_path, ["Zürich,Zoë", "Zu\u0308rich,Zoe\u0308"])
    assert {(case.site, case.subject) for case in dataset.cases} == {("Zürich", "zoë")}
    assert not dataset.problems


def test_recurring_ids_require_travelled_column(tmp_path):
    rows = [f"{site},{number}" for site in "AB" for number in range(1, 4)]
    (problem,) = list_label_problems(ambiguous := read_subjects(tmp_path, rows))
    assert "include the site" in problem and "travelled" in problem
    travelling = read_subjects(tmp_path, [f"{row},yes" for row in rows], "subject,travelled")
    assert not list_label_problems(travelling)
    assert len({case.subject for case in travelling.cases}) == 3
    for dataset, problem_count in ((ambiguous, 1), (travelling, 0)):
        write_manifest(tmp_path / "copy.csv", dataset.cases)
        assert len(list_label_problems(find_cases(tmp_path / "copy.csv"))) == problem_count


def test_few_shared_ids_are_merged(tmp_path):
    dataset = read_subjects(tmp_path, ["A,1", "A,2", "A,3", "B,3", "B,4", "B,5"])
    assert len({case.subject for case in dataset.cases}) == 5
    assert not list_label_problems(dataset)


def test_accepted_and_split_columns(tmp_path):
    dataset = read_subjects(tmp_path, ["A,TRUE,train", "A,no,", "A,1,Test"], "accepted,split")
    assert [(case.site, case.accepts_predictions, case.held_out) for case in dataset.cases] == [
        ("A", True, False),
        ("A", False, False),
        ("A-test", True, True),
    ]


@pytest.mark.parametrize("site", ["=1+1", "-5", "'=x", "a\tb\n", "a\\n", "'s-Gravenhage"])
def test_written_manifest_round_trips(tmp_path, site):
    images = (tmp_path / "t2.nii", tmp_path.parent / "adc.nii")
    cases = (
        Case(site, "@a", images, tmp_path / "m.nii", "+1", channel_names=("T2", "ADC")),
        Case("z", "b", images, None, "2", held_out=True),
    )
    write_manifest(tmp_path / "manifest.csv", cases)
    dataset = find_cases(tmp_path / "manifest.csv")
    assert dataset.cases == cases
    assert [case.channel_names for case in dataset.cases] == [("T2", "ADC"), None]
