"""The grade and its conditions in the marker's comment."""

import pytest

from splatward_core import Marker, get_marker, read_splats, write_splats
from splatward_core.scene.protection_marker import COMMENT_PREFIX, GradeConditions, create_marker, with_marker

pytestmark = pytest.mark.usefixtures("isolated_home")


@pytest.mark.parametrize("extension", ["ply", "compressed.ply", "spz"])
def test_grade_and_its_conditions_survive_a_file(extension, scene, tmp_path):
    conditions = GradeConditions(resolution=64, objective="targeted")
    marker = create_marker(draft=False, grade="not covered", conditions=conditions)
    write_splats(with_marker(read_splats(scene), marker), tmp_path / f"b.{extension}")
    assert get_marker(read_splats(tmp_path / f"b.{extension}")) == Marker("failed", "not covered", conditions)


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("resolution=32", "protected"),
        ("resolution=0", "changed"),
        ("resolution=9999", "changed"),
        ("resolution=²", "changed"),
        ("objective=other", "changed"),
    ],
)
def test_invalid_condition_reads_as_changed(field, expected, scene):
    splats = with_marker(read_splats(scene), Marker("protected", "weak"))
    digest = splats.comments[-1].split()[-1]
    assert get_marker(splats.with_comment(COMMENT_PREFIX, f"2 final weak {field} {digest}")).protection == expected
