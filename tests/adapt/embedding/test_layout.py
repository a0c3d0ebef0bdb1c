import numpy as np
import pytest
from scipy.spatial.distance import cdist

from siteadapt.adaptation.embedding.layout import align_layouts, compute_layouts
from siteadapt.adaptation.embedding.points import select_case_vectors
from siteadapt.adaptation.embedding.separation import compute_site_distance
from siteadapt.planner.data.case import Case


def test_umap_separates_clusters_deterministically():
    features = np.random.default_rng(0).normal(size=(16, 20))
    features[8:] += 6
    method, (first, again, few) = compute_layouts([features, features, features[:5]], seed=1)
    assert method == "UMAP"
    assert np.array_equal(first, again)
    assert cdist(first[:8], first[8:]).min() > cdist(first[:8], first[:8]).mean()
    assert np.isfinite(few).all()


@pytest.mark.parametrize("features", [np.ones((1, 4)), np.eye(2), np.ones((9, 4))])
def test_few_unique_points_use_pca(features):
    method, (layout,) = compute_layouts([features], seed=0)
    assert (method, layout.shape) == ("PCA", (len(features), 2))
    assert len(np.unique(layout, axis=0)) == len(np.unique(features, axis=0))


def test_patch_points_depend_on_case_count():
    patches = np.arange(32.0)[:, None]
    assert select_case_vectors(patches, case_count=500) == {None: 15.5}
    assert list(select_case_vectors(patches, case_count=20)) == [4, 12, 20, 28]
    assert len(select_case_vectors(patches, case_count=2)) == 32


def test_alignment_undoes_rotation_mirroring_and_scale():
    first = np.random.default_rng(0).normal(size=(12, 2))
    second = 7 * first @ np.array([[0.6, 0.8], [0.8, -0.6]]) + 3
    cases = [index // 2 for index in range(12)]
    assert np.allclose(align_layouts([first, second], [cases, cases]), [first, first])


@pytest.mark.parametrize("shift", [0, 1, 3])
def test_site_distance_is_in_standard_deviations(shift):
    rng = np.random.default_rng(0)
    vectors = {
        Case(site, str(index), (), None, f"{site}{index}"): 50 * (rng.normal(size=400) + offset)
        for site, offset in (("a", 0), ("b", shift))
        for index in range(20)
    }
    assert compute_site_distance(vectors) == pytest.approx(shift, abs=0.15)
