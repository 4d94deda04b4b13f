"""A changed copy shares the tensors that it has in common with its original."""

import numpy as np
import pytest

from helpers.scenes import create_ball_columns, write_ply
from splatward.evaluation.alignment import convert_with_shared_tensors
from splatward.rendering import Gaussians
from splatward_core import read_splats


@pytest.mark.parametrize(("column", "parameter"), [("f_dc_1", "base_colors"), ("y", "means"), ("f_rest_2", "sh_rest")])
def test_only_the_changed_parameter_is_copied(column, parameter, tmp_path, monkeypatch):
    monkeypatch.setattr("splatward_core.scene.splats._ITERATION_BLOCK_ROWS", 64)
    columns = create_ball_columns()
    columns["x"][[3, 100]] = np.nan
    original_splats = read_splats(write_ply(tmp_path / "original.ply", columns))
    columns[column][[150, 299]] += 1
    changed_splats = read_splats(write_ply(tmp_path / "changed.ply", columns))
    original = Gaussians.from_splats(original_splats)

    actual = convert_with_shared_tensors(changed_splats, original)

    for name, tensor in actual.parameters().items():
        assert tensor.equal(getattr(Gaussians.from_splats(changed_splats), name))
        assert getattr(original, name).equal(getattr(Gaussians.from_splats(original_splats), name))
        assert (tensor is getattr(original, name)) == (name != parameter)
