"""Affine transforms of Gaussians, and their estimation from moved centers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from helpers.scenes import create_ball_columns
from splatward.rendering import Gaussians, render
from splatward_core import (
    Camera,
    Splats,
    SplatwardError,
    apply_vertex_transforms,
    create_record_array,
    transform_splats,
)


@pytest.fixture
def splats():
    return Splats(create_record_array(create_ball_columns(400, degree=3)))


def create_random_affine(seed, scale):
    """Return a matrix [4, 4] that applies `scale`, a scalar or one factor per axis, and then a random rigid motion."""
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.random(random_state=seed).as_matrix() @ np.diag(np.broadcast_to(scale, 3))
    matrix[:3, 3] = np.random.default_rng(seed).normal(size=3)
    return matrix


def compute_covariances(splats):
    rotations = Rotation.from_quat(splats.quats, scalar_first=True).as_matrix()
    scaled_axes = rotations * np.exp(splats.log_scales)[:, None]
    return scaled_axes @ scaled_axes.transpose(0, 2, 1)


@pytest.mark.parametrize(("seed", "scale"), [(0, 1), (1, 2.5), (2, -0.5)])
def test_transformed_scene_renders_the_same_from_the_transformed_camera(splats, seed, scale):
    matrix = create_random_affine(seed, scale)
    camera = Camera.from_look_at(np.array([1, -1, 3.0]), np.zeros(3), np.eye(3)[1], size=48)
    # For a reflection, negating the camera's x axis keeps its rotation proper, and mirrors the image.
    rotation = matrix[:3, :3] / abs(scale) @ camera.rotation * (np.sign(scale), 1, 1)
    transformed_camera = replace(camera, rotation=rotation, position=matrix[:3] @ [*camera.position, 1])
    expected = render(Gaussians.from_splats(splats), camera)[0]
    actual = render(Gaussians.from_splats(transform_splats(splats, matrix)), transformed_camera)[0]
    if scale < 0:
        actual = actual.flip(1)
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("scale", [(1, 2, 3), (-1, 0.2, 1)])
def test_non_uniform_scale_transforms_each_covariance(splats, scale):
    matrix = create_random_affine(3, scale)
    expected = matrix[:3, :3] @ compute_covariances(splats) @ matrix[:3, :3].T
    actual = compute_covariances(transform_splats(splats, matrix))
    assert actual == pytest.approx(expected, abs=1e-5)


def test_identity_changes_no_bit(splats):
    actual, _ = apply_vertex_transforms(splats, splats.positions, np.eye(4))
    assert actual.rows.tobytes() == splats.rows.tobytes()


def test_two_segments_are_recovered_from_their_centers(splats):
    left_mask = splats.positions[:, 0] < 0
    expected = transform_splats(splats, create_random_affine(4, 2), left_mask)
    expected = transform_splats(expected, create_random_affine(5, 1), ~left_mask)
    actual, is_single_transform = apply_vertex_transforms(splats, expected.positions, np.eye(4))
    assert not is_single_transform
    assert compute_covariances(actual) == pytest.approx(compute_covariances(expected), abs=1e-4)
    assert actual.sh_rest == pytest.approx(expected.sh_rest, abs=1e-4)


def test_zero_scale_is_rejected(splats):
    with pytest.raises(SplatwardError, match="scaled to zero"):
        apply_vertex_transforms(splats, splats.positions, np.diag([1.0, 0, 1, 1]))
