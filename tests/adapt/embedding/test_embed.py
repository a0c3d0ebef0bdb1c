import pytest
from PIL import Image

from siteadapt.commands.embed import embed
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.runtime.errors import InputError
from tests.adapt.evaluation.models import save_model_with_history
from tests.adapt.evaluation.scans import make_bar_mask, read_rows, save_case


def test_embed_ignores_labels_and_escapes_names(tmp_path):
    sites = ("$x^$", "<script>", "_hidden")
    for seed in range(6):
        save_case(
            tmp_path / "data" / sites[seed % 3], f"=case{seed}", make_bar_mask(3 + seed), seed
        )
    for label in tmp_path.glob("data/*/labels/*"):
        label.write_bytes(b"no scan")
    trained_paths = [tmp_path / "data/_hidden/images/=case2.nii.gz"]
    models = [
        save_model_with_history(tmp_path / "$y^$"),
        save_model_with_history(tmp_path / "other", trained_paths=trained_paths),
    ]
    embedding = embed(models, tmp_path / "data", tmp_path / "out")
    assert (embedding.method, embedding.models, embedding.sites) == (
        "UMAP",
        ("$y^$", "other"),
        sites,
    )
    rows = read_rows(tmp_path / "out/embedding.csv")
    assert {row["case"] for row in rows} == {f"'=case{seed}" for seed in range(6)}
    table = embedding.to_dataframe()
    assert (list(table.columns), len(table)) == (list(rows[0]), len(rows))
    page = embedding.page_path.read_text()
    assert "<script" not in page and "do not prove good masks" in page
    assert page.count('<div class="point') == len(rows)
    assert {(p.model, p.case) for p in embedding.points if p.trained} == {("other", "=case2")}
    figure = embedding.plot_path.with_suffix(".svg").read_text()
    assert all(text in figure for text in ("_hidden", "training scan", "distance between sites"))
    assert embedding.plot_path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    with Image.open(embedding.plot_path) as image:
        assert image.width > 2 * image.height


def test_embed_skips_corrupt_case_and_resumes(tmp_path, monkeypatch):
    images = [
        save_case(tmp_path / "site", name, make_bar_mask(8), seed)
        for seed, name in enumerate("abc")
    ]
    images[1].write_bytes(b"no scan")
    arguments = (save_model_with_history(tmp_path / "model"), tmp_path / "site", tmp_path / "out")
    for _ in range(2):
        with pytest.raises(InputError, match=r"b\.nii\.gz"):
            embed(*arguments)
        assert {row["case"] for row in read_rows(tmp_path / "out/embedding.csv")} == {"a", "c"}
        monkeypatch.setattr(Predictor, "extract_features", lambda *_: pytest.fail("encoded again"))
    with pytest.raises(InputError, match="other seed"):
        embed(*arguments, seed=1)
