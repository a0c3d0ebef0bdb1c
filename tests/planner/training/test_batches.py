import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from siteadapt.planner.data.labels import IGNORE_INDEX
from siteadapt.planner.training.intensity import augment_intensity
from siteadapt.planner.training.prior import augment_prior_mask, dilate_mask
from siteadapt.planner.training.sampler import Sampler
from siteadapt.planner.training.spatial import (
    extract_patch,
    get_patch_shape,
    list_present_classes,
    sample_affine_matrix,
)
from tests.tiny import make_ball_mask, make_cached_volume, make_plain_labels, make_tiny_plan

SHAPE = (14, 22, 26)
plans = st.builds(
    lambda layout, augmentation: make_tiny_plan(*layout, augmentation=augmentation),
    st.sampled_from([((8, 16, 12), (2, 1, 1)), ((4, 16, 16), (5, 1, 1)), ((12, 16), (1, 1))]),
    st.sampled_from(["scanner", "nnunet"]),
)
seeds = st.integers(0, 10**6)


def sample_warping_matrix(plan, rng):
    while np.array_equal(np.abs(matrix := sample_affine_matrix(plan, rng)), np.eye(3)):
        pass
    return matrix


@given(plans, seeds, st.sampled_from([sample_affine_matrix, sample_warping_matrix]))
def test_extract_patch_keeps_image_and_classes_aligned(plan, seed, sample_matrix):
    """Each voxel's intensity is its position, which identifies the source of its class."""
    rng = np.random.default_rng(seed)
    classes = np.uint8(make_ball_mask(SHAPE, (5, 8, 9), 6)) + 2 * (np.indices(SHAPE)[2] > 19)
    volume = make_cached_volume(
        np.concatenate([np.indices(SHAPE), np.ones((1, *SHAPE))]), classes, make_plain_labels(2)
    )
    start, shape, matrix = (
        rng.integers([0, -6, -6], 13),
        get_patch_shape(plan),
        sample_matrix(plan, rng),
    )
    patch = extract_patch(volume, start, shape, matrix, padding_class=IGNORE_INDEX)

    half_size = (np.array(shape) - 1) / 2
    positions = ((np.indices(shape).T - half_size) @ matrix.T + start + half_size).T
    patch_image, actual = patch.image.numpy(), patch.classes.numpy()
    inside = patch_image[3] > 0.9999
    np.testing.assert_allclose(patch_image[:3, inside], positions[:, inside], atol=0.01)
    assert (actual[patch_image[3] < 0.3] == IGNORE_INDEX).all() and (
        actual[patch_image[3] > 0.7] != IGNORE_INDEX
    ).all()
    for value in range(3):
        fraction = ndimage.map_coordinates(np.float32(classes == value), positions, order=1)
        assert (actual[inside & (fraction > 0.55)] == value).all()


@given(plans, seeds)
def test_intensity_augmentation_preserves_geometry(plan, seed):
    image = torch.full((1, *get_patch_shape(plan)), -1.0)
    image[..., 2:7, 3:9] = 1
    augmented = augment_intensity(image, plan, np.random.default_rng(seed), strength=10)
    assert not augmented.equal(image)
    assert augmented[..., 3:6, 4:8].mean() > augmented[..., 9:, :].mean()
    assert augmented[..., 3:6, 4:8].mean() > augmented[..., 10:].mean()


def test_last_third_of_batch_is_foreground():
    classes = make_ball_mask((40, 60, 60), (5, 50, 9), 3)
    sampler = Sampler(
        [make_cached_volume(np.ones((1, *classes.shape)), classes)],
        make_tiny_plan(),
        make_plain_labels(),
    )
    rng = np.random.default_rng(0)
    foreground_rates = np.mean(
        [sampler.sample_batch(3, rng).classes.flatten(1).any(1) for _ in range(30)], axis=0
    )
    assert foreground_rates[2] > 0.9 and foreground_rates[:2].max() < 0.3


def test_sparse_labels_give_annotated_patches():
    classes = np.full((40, 60, 60), IGNORE_INDEX)
    classes[20, 28:34, 28:34] = 0
    labels = make_plain_labels(ignore=2)
    volume = make_cached_volume(np.ones((1, *classes.shape)), classes, labels)
    sampler = Sampler([volume], make_tiny_plan((16, 16)), labels)
    assert (sampler.sample_batch(12, np.random.default_rng(0)).classes == 0).flatten(1).any(1).all()


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 2)])
def test_tiny_constant_images_give_finite_batches(shape):
    volume = make_cached_volume(np.zeros((1, *shape)), np.ones(shape))
    batch = Sampler([volume], make_tiny_plan(), make_plain_labels()).sample_batch(
        40, np.random.default_rng(0)
    )
    assert batch.images.isfinite().all()


def test_prior_augmentation_dilates_and_erodes():
    prior, rng = (
        torch.tensor(make_ball_mask((12, 16, 16), (6, 8, 8), 4)).byte(),
        np.random.default_rng(0),
    )
    changes = {
        int(np.sign(int(augment_prior_mask(prior, rng).sum()) - int(prior.sum())))
        for _ in range(60)
    }
    assert changes == {-1, 0, 1}


@given(st.integers(0, 99), st.floats(1, 8), st.tuples(*[st.integers(1, 20)] * 3))
def test_dilation_matches_the_distance_transform(seed, radius, shape):
    mask = np.random.default_rng(seed).random(shape) < 0.002
    mask.flat[seed % mask.size] = True
    expected = ndimage.distance_transform_edt(~mask) <= radius
    np.testing.assert_array_equal(dilate_mask(mask, radius), expected)


@given(st.lists(st.sampled_from([0, 1, 7, 255]), min_size=1))
def test_present_classes_are_listed(values):
    assert list_present_classes(torch.tensor(values, dtype=torch.uint8)) == sorted(set(values))
