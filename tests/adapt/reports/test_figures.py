import io
from xml.etree import ElementTree

import pytest
from PIL import Image

from siteadapt.adaptation.reports.figures import (
    create_figure,
    list_figure_paths,
    render_figure,
    save_figure,
)
from siteadapt.planner.runtime.workspace import Workspace

TITLE = r"$\bad{$ <b>北京"


def render_example():
    with create_figure(2, 1) as figure:
        figure.subplots().set_title(TITLE)
        return render_figure(figure)


@pytest.mark.filterwarnings("error")
def test_figure_is_reproducible_and_keeps_names_as_text(tmp_path):
    files = render_example()
    assert files == render_example()
    image = Image.open(io.BytesIO(files["png"]))
    assert image.size == (600, 300) and image.info["dpi"] == pytest.approx((300, 300), abs=0.01)
    assert TITLE in ElementTree.fromstring(files["svg"]).itertext()
    assert files["pdf"].startswith(b"%PDF") and b"/Type3" not in files["pdf"]
    save_figure(Workspace(tmp_path, "score"), "figures/a", files)
    paths = list_figure_paths(tmp_path, "figures/a")
    assert [path.read_bytes() for path in paths] == list(files.values())
