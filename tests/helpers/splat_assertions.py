"""Assertions that compare assets."""

import numpy as np

from splatward_core import ActivatedSplats, NoticeCollector, read_blocks


def collect_notices(path):
    """Return the notices about the scene at `path`, as they are collected when it is read in blocks."""
    collector = NoticeCollector(read_blocks(path))
    list(collector.blocks)
    return collector.list_notices()


def assert_same_gaussians(actual_splats, expected_splats, quat_tolerance=1e-5):
    """Assert that two assets render the same Gaussians in the same order. A quaternion may differ in sign."""
    actual = ActivatedSplats.from_splats(actual_splats)
    expected = ActivatedSplats.from_splats(expected_splats)
    for name in ("positions", "log_scales", "opacities", "base_colors", "sh_rest"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=2e-5, rtol=1e-5, err_msg=name)
    quat_cosines = np.abs((actual.quats * expected.quats).sum(1))
    np.testing.assert_array_less(1 - quat_tolerance, quat_cosines)
    np.testing.assert_equal(actual.antialiased, expected.antialiased)
