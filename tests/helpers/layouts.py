"""Generated scenes with +Z up, whose walls, ground and subject are known, for tests of camera placement."""

import numpy as np

from splatward_core import Splats

ROOM_EXTENTS = np.array([5.0, 4.0, 2.6])
SUBJECT_CENTER = np.array([2.5, 2.0, 1.1])
SUBJECT_COUNT = 1500


def create_surface(points, size):
    """Return opaque, round Gaussians of random colors at `points` [N, 3]."""
    count = len(points)
    return Splats.from_arrays(
        points,
        quats=np.tile([1, 0, 0, 0], (count, 1)),
        log_scales=np.full((count, 3), np.log(size)),
        opacity_logits=np.full(count, 3),
        base_colors=np.random.default_rng(0).random((count, 3)),
    ).with_up("+z")


def create_box(extents, count, size):
    """Return the six faces of a box with one corner at the origin, at a uniform density."""
    rng = np.random.default_rng(1)
    points = rng.random((count, 3))
    face_areas = 1 / np.array(extents)
    points[np.arange(count), rng.choice(3, count, p=face_areas / face_areas.sum())] = rng.integers(0, 2, count)
    return create_surface(points * extents, size)


def create_sphere(center, radius, count, size):
    directions = np.random.default_rng(2).normal(size=(count, 3))
    return create_surface(center + radius * directions / np.linalg.norm(directions, axis=1, keepdims=True), size)


def create_block(lower, upper, count, size):
    """Return Gaussians that fill a box, which may be flat."""
    return create_surface(np.random.default_rng(3).uniform(lower, upper, (count, 3)), size)


def create_subject_in_room():
    """Return a room with a small sphere in it, whose Gaussians are the first `SUBJECT_COUNT`."""
    return create_sphere(SUBJECT_CENTER, 0.3, SUBJECT_COUNT, 0.02).concatenate(create_box(ROOM_EXTENTS, 5000, 0.1))
