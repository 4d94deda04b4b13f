"""The automatic rig's views of real objects and of a room, checked by rendering them."""

import numpy as np
import pytest

from helpers.scenes import get_dataset_path
from splatward.rendering import Gaussians, render
from splatward_core import Splats, create_automatic_rig, read_splats

ROOM_CENTER = 10
ROOM_HALF_EXTENTS = (3, 1.3, 2)


def render_alpha(gaussians, camera):
    return render(gaussians, camera.with_resolution(32))[1]


def create_room(count=20_000):
    """Return Gaussians on the six faces of a box."""
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, (count, 3))
    points[np.arange(count), rng.integers(0, 3, count)] = rng.choice([-1, 1], count)
    return Splats.from_arrays(
        points * ROOM_HALF_EXTENTS + ROOM_CENTER,
        quats=np.tile([1, 0, 0, 0], (count, 1)),
        log_scales=np.full((count, 3), -3),
        opacity_logits=np.full(count, 3),
        base_colors=np.full((count, 3), 0.5),
    )


@pytest.mark.dataset
@pytest.mark.parametrize("name", ["playbot.ply", "koala.ply", "statue_angel.ply"])
def test_rig_frames_a_real_object(name):
    splats = read_splats(get_dataset_path(name))
    gaussians = Gaussians.from_splats(splats)
    rig = create_automatic_rig(splats)
    assert rig.kind == "object"
    for camera in rig.held_out:
        assert camera.compute_frustum_mask(splats.positions).mean() > 0.97
        assert (render_alpha(gaussians, camera) > 0.5).float().mean() > 0.1


def test_rig_is_inside_a_room():
    room = create_room()
    rig = create_automatic_rig(room)
    positions = np.array([camera.position for camera in rig.training + rig.held_out])
    assert rig.kind == "room"
    assert (np.abs(positions - ROOM_CENTER) < (2, 1, 1.5)).all()
    assert render_alpha(Gaussians.from_splats(room), rig.held_out[0]).mean() > 0.7
