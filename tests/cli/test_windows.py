"""Imitations of Windows: its code pages, file locks, file names and checkouts."""

import ast
import errno
import io
import ntpath
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st

import siteadapt
from siteadapt.planner.data import output_paths
from siteadapt.planner.io.dicom_index import read_header
from siteadapt.planner.io.reading import read_image, read_label
from siteadapt.planner.io.writing import get_mask_suffix, write_mask
from siteadapt.planner.preprocessing.cache import Cache, get_cache_directory
from siteadapt.planner.preprocessing.volumes import CachedTensors
from siteadapt.planner.runtime import atomic
from tests.tiny import write_site

REPOSITORY = Path(__file__).parents[2]
SOURCE_PATHS = [
    path
    for directory in ("planner", "adapt", "siteadapt", "examples")
    for path in (REPOSITORY / directory).rglob("*.py")
]
VOXELS = np.arange(3 * 4 * 5, dtype=np.uint8).reshape(3, 4, 5)
POSIX_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios"}
POSIX_ATTRIBUTES = {
    *("fork", "getuid", "geteuid", "killpg", "setsid", "sched_getaffinity", "sysconf", "statvfs"),
    *("nice", "getloadavg", "mkfifo", "O_DIRECTORY", "O_NOFOLLOW", "alarm", "pthread_kill"),
    *("SIGKILL", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGPIPE", "SIGCHLD"),
}


def find_source_lines(is_match):
    return [
        f"{path.relative_to(REPOSITORY)}:{node.lineno}"
        for path in SOURCE_PATHS
        for node in ast.walk(ast.parse(path.read_bytes()))
        if is_match(node)
    ]


def uses_locale_encoding(node):
    if not isinstance(node, ast.Call):
        return False
    function = ast.unparse(node.func)
    name, keywords = function.rpartition(".")[2], {keyword.arg for keyword in node.keywords}
    if "encoding" in keywords:
        return False
    if name == "open" and not function.endswith("Image.open"):
        modes = [item.value for item in node.args if isinstance(item, ast.Constant)]
        return not any("b" in str(mode) for mode in modes)
    encoding_index = {"read_text": 0, "write_text": 1}.get(name, -1)
    return len(node.args) <= encoding_index or ("subprocess" in function and "text" in keywords)


def is_posix_only(node):
    match node:
        case ast.Import(names=names):
            return any(alias.name in POSIX_MODULES for alias in names)
        case ast.ImportFrom(module=module):
            return module in POSIX_MODULES
        case ast.Attribute(value=ast.Name(id="os" | "signal"), attr=name):
            return name in POSIX_ATTRIBUTES
    return False


@pytest.mark.parametrize(
    ("is_match", "example"),
    [(uses_locale_encoding, "path.open('w')"), (is_posix_only, "os.sched_getaffinity(0)")],
)
def test_source_is_portable(is_match, example):
    assert any(map(is_match, ast.walk(ast.parse(example))))
    assert find_source_lines(is_match) == []


@pytest.mark.parametrize("encoding", ["cp1252", "cp437", "cp932"])
def test_output_is_redirected_in_a_legacy_code_page(run_cli, tmp_path, monkeypatch, encoding):
    site = write_site(tmp_path / "Łódź", case_count=1)
    for options in ([], ["--json"], ["--help"]):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding))
            assert run_cli("check", site, *options)[0] == 0
        stream.flush()
        assert (b"Usage" if "--help" in options else rb"\u0141") in stream.buffer.getvalue()


@pytest.fixture(params=["links", "copies"])
def ascii_only_itk(request, monkeypatch, tmp_path):
    """Make SimpleITK refuse non-ASCII paths, for a user whose name is not ASCII either."""

    def restrict_function(owner, name):
        function = getattr(owner, name)

        def call_restricted(*arguments, **options):
            assert all(str(a).isascii() for a in arguments if isinstance(a, str | Path))
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, call_restricted)

    def refuse_link(*arguments):
        raise OSError(errno.EINVAL, "A required privilege is not held by the client")

    restrict_function(sitk, "ReadImage")
    restrict_function(sitk, "WriteImage")
    restrict_function(sitk.ImageFileReader, "SetFileName")
    if request.param == "copies":
        monkeypatch.setattr(Path, "symlink_to", refuse_link)
    for name in ("Łukasz", "Public"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "Łukasz"))
    monkeypatch.setenv("PUBLIC", str(tmp_path / "Public"))
    yield
    assert not list((tmp_path / "Public").iterdir())


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd", ".dcm"])
def test_itk_reads_and_writes_non_ascii_paths(ascii_only_itk, tmp_path, suffix):
    (tmp_path / "ascii").mkdir()
    sitk.WriteImage(sitk.GetImageFromArray(VOXELS), tmp_path / "ascii" / f"scan{suffix}")
    expected = read_image([tmp_path / "ascii" / f"scan{suffix}"])
    directory = (tmp_path / "ascii").rename(tmp_path / "Łódź")
    path = (directory / f"scan{suffix}").rename(directory / f"肺{suffix}")
    scan = read_image([path])
    assert np.array_equal(scan.array, expected.array) and np.allclose(scan.affine, expected.affine)
    mask_path = directory / f"mąska{get_mask_suffix(path)}"
    write_mask(scan.replace_array(np.uint8(scan.array > 9)), path, mask_path)
    assert np.array_equal(read_label(mask_path).array, scan.array > 9)


@pytest.mark.parametrize(
    ("field", "names"),
    [
        ("dane/Łódź.raw", ["dane/Łódź.raw"]),
        ("LIST\nŁ.raw\nŹ.raw\nŻ.raw", ["Ł.raw", "Ź.raw", "Ż.raw"]),
        ("Ł%d.raw 1 3 1", ["Ł1.raw", "Ł2.raw", "Ł3.raw"]),
    ],
)
def test_itk_reads_non_ascii_data_files(ascii_only_itk, tmp_path, field, names):
    (tmp_path / "dane").mkdir()
    for name, part in zip(names, np.split(VOXELS, len(names)), strict=True):
        (tmp_path / name).write_bytes(part.tobytes())
    header = f"NDims = 3\nDimSize = 5 4 3\nElementType = MET_UCHAR\nElementDataFile = {field}\n"
    (tmp_path / "scan.mhd").write_bytes(header.encode())
    assert np.array_equal(read_image([tmp_path / "scan.mhd"]).array[0], VOXELS)


def test_overwritten_dicom_file_is_parsed_again(tmp_path, monkeypatch):
    path, keys, stat = tmp_path / "scan.dcm", [], Path.stat
    for modification_time in (1, 2):
        sitk.WriteImage(sitk.GetImageFromArray(VOXELS[:modification_time]), path)
        status = SimpleNamespace(st_ino=1, st_ctime_ns=0, st_mtime_ns=modification_time, st_size=9)
        monkeypatch.setattr(Path, "stat", lambda _, status=status: status)
        keys.append(read_header(path).series_key)
        monkeypatch.setattr(Path, "stat", stat)
    assert keys[0] != keys[1]


@pytest.fixture
def file_locks(monkeypatch):
    """Refuse to rename, replace or delete a file that this process has open or mapped."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")

    def restrict_function(name):
        function = getattr(os, name)

        def call_restricted(*paths, **options):
            busy = Path("/proc/self/maps").read_text("utf-8")
            busy += "".join(f"{file.path}\n" for file in psutil.Process().open_files())
            # filelock has another implementation for Windows.
            if any(f"{path}\n" in busy and not str(path).endswith("lock") for path in paths):
                error = PermissionError(errno.EACCES, "The file is being used by another process")
                error.winerror = 32
                raise error
            return function(*paths, **options)

        monkeypatch.setattr(os, name, call_restricted)

    for name in ("rename", "replace", "unlink"):
        restrict_function(name)
    monkeypatch.setattr(atomic, "time", SimpleNamespace(sleep=lambda seconds: None))


def test_commands_close_files_before_replacing_or_deleting_them(
    file_locks, site, plan_file, tmp_path, monkeypatch
):
    monkeypatch.setenv("SITEADAPT_CACHE", str(tmp_path / "cache"))
    model = siteadapt.train_source(site, tmp_path / "model", steps=3, plan=plan_file)
    assert len(siteadapt.predict(model, site, tmp_path / "masks")) == 4
    assert siteadapt.clear_cache() and not list(get_cache_directory().glob("*.safetensors"))


def test_cache_entry_that_another_command_mapped_is_reused(file_locks):
    def create_tensors():
        return {"values": torch.ones(4)}

    def create_concurrently():
        CachedTensors(Cache(), "concurrent", create_tensors).read_tensor("values")
        return create_tensors()

    assert Cache().get_or_create("concurrent", create_concurrently).exists()


def test_replacing_an_open_file_is_retried_and_then_explained(file_locks, tmp_path):
    (path := tmp_path / "cases.csv").write_bytes(b"old")
    with path.open("rb") as file:
        with pytest.raises(siteadapt.InputError, match="Close any program that has it open"):
            atomic.write_atomically(path, b"new")
        assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
        atomic.time.sleep = lambda seconds: file.close()
        atomic.write_atomically(path, b"new")
    assert path.read_bytes() == b"new"


@pytest.mark.skipif(not hasattr(ntpath, "isreserved"), reason="needs Python 3.13")
@given(
    st.lists(
        st.lists(st.sampled_from(["aux", "COM1", "nul", "conin$", "lpt²", *"a. :?/"]), max_size=3),
        max_size=30,
    )
)
def test_output_names_are_valid_on_windows(name_parts):
    names = [*map("".join, name_parts), "auxiliary"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(output_paths, "_IS_WINDOWS", True)
        file_names = output_paths.make_unique_file_names(names)
    assert file_names[-1] == "auxiliary" and len({n.lower() for n in file_names}) == len(names)
    paths = (f"C:\\masks\\{name}{suffix}" for name in file_names for suffix in ("", ".nii.gz"))
    assert not any(map(ntpath.isreserved, paths))


def test_checkout_without_symbolic_links_is_importable(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__", "planner", "adaptation")
    for name in ("siteadapt", "planner", "adapt"):
        shutil.copytree(REPOSITORY / name, tmp_path / name, ignore=ignore)
    (tmp_path / "siteadapt/planner").write_text("../planner", "ascii")
    (tmp_path / "siteadapt/adaptation").write_text("../adapt", "ascii")
    code = "import siteadapt.adaptation.reports.names as names; print(names.__file__)"
    output = subprocess.check_output([sys.executable, "-S", "-E", "-c", code], cwd=tmp_path)
    assert Path(os.fsdecode(output.strip())) == tmp_path / "adapt/reports/names.py"
