"""How the strength and the editors' names resolve, and that resolving them keeps the keys of stored work."""

import pytest

from splatward_core import DeliverSettings, EvaluateSettings, ProtectSettings
from splatward_core.settings.hashing import select_hashed_settings


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, "untargeted"),
        ({"strength": "strong"}, "targeted"),
        ({"strength": "strong", "objective": "untargeted"}, "untargeted"),
        ({"objective": "segmentation"}, "segmentation"),
    ],
)
def test_strength_sets_the_objective_unless_one_is_given(values, expected):
    settings = ProtectSettings(**values)
    assert settings.resolved_objective == expected
    assert select_hashed_settings("protect", settings)["objective"] == expected


@pytest.mark.parametrize(
    "values", [{}, {"strength": "strong"}, {"strength": "strong", "objective": "targeted"}, {"objective": "targeted"}]
)
def test_batch_key_has_the_overrides_of_the_first_release(values):
    assert ProtectSettings(**values).get_overrides() == values


def test_former_default_objective_leaves_the_batch_key_unchanged():
    assert ProtectSettings(objective="untargeted", encoder=["sd1"]).get_overrides() == {}


@pytest.mark.parametrize("settings_class", [ProtectSettings, EvaluateSettings, DeliverSettings])
def test_editor_name_becomes_its_repository(settings_class):
    settings = settings_class(encoder=["sdxl", "stabilityai/sdxl-vae", "./sdxl"])
    assert settings.encoder == ("stabilityai/sdxl-vae", "./sdxl")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, [512]),
        ({"encoder": ["sd1", "flux2"]}, [512, 1024]),
        ({"encoder": ["sdxl"], "resolution": 256}, [256]),
        ({"encoder": ["sdxl"], "draft": True}, [128]),
    ],
)
def test_training_includes_the_working_size_of_the_editors_by_default(values, expected):
    assert ProtectSettings(**values).training_resolutions == expected


def test_named_editor_needs_no_permission_on_a_server_only_as_an_encoder():
    repository = "black-forest-labs/FLUX.2-klein-4B"
    assert repository not in ProtectSettings(encoder=["flux2"]).list_models()
    assert repository in ProtectSettings(sam=repository).list_models()
