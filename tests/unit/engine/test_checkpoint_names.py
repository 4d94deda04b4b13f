"""The names of checkpoints, in this process and on a server. They must survive an upgrade that adds settings."""

import hashlib
import json
from dataclasses import make_dataclass, replace
from pathlib import Path

import pytest

from splatward.execution.staging import reserve_checkpoint_path
from splatward.server.job_record import JobInput, JobRequest
from splatward_core import hash_path
from splatward_core.settings.base import declare_setting
from splatward_core.settings.registry import JOB_SPECS

# One request of each kind, as release 0.1.0 serialized it, and the digest that its server computed.
RELEASED_VALUES = {
    "protect": json.loads("""{
        "rig": "auto", "strength": "strong", "draft": false, "method": "baked", "objective": "untargeted",
        "budget": null, "resolution": null, "steps": null, "seed": 5, "encoder": ["stabilityai/sd-vae-ft-mse"],
        "sam": "facebook/sam-vit-base", "again": false
    }"""),
    "edit": json.loads("""{
        "rig": "auto", "gt_view": 2, "prompt": "a", "editor": "timbrooks/instruct-pix2pix", "resolution": 512,
        "seed": 0, "denoising_steps": 5, "text_guidance": 7.5, "image_guidance": 1.5, "click": null,
        "rectangle": null, "words": "", "box": [0.0, 0.0, 0.0, 1.0, 1.0, 1.0], "sam": "facebook/sam-vit-base",
        "detector": "google/owlvit-base-patch32", "method": "anchored", "views": 24, "gt_iterations": 30,
        "view_iterations": 3, "view_order": "distance", "separate_loras": true, "lora_rank": 4,
        "learning_rate": 0.0001, "own_weight": 1.0, "neighbour_weight": 1.0, "gt_weight": 1.0, "update_steps": 1500,
        "perceptual": "timm/vgg16.tv_in1k"
    }"""),
}
RELEASED_DIGESTS = {
    "protect": "05f962937f151ba9c804f0e08545e75784b1afc9ca581cd97d61c7196665b856",
    "edit": "485fb4f0fe1103a7e3b9c3cbc77a6bb1837783df3d58c4a0ae5d9e8056f722fa",
}
TARGET = Path("result.ply")

pytestmark = [pytest.mark.parametrize("kind", RELEASED_VALUES), pytest.mark.usefixtures("isolated_home")]


def get_checkpoint_names(kind, settings):
    """Return the name of the request's checkpoint in this process, and on a server."""
    request = JobRequest(kind, "scan", settings, {"scene": JobInput(Path("0123"), "scan.ply")})
    with reserve_checkpoint_path(kind, settings, {}, TARGET) as path:
        return path.name, request.compute_digest()


def create_extended_settings(kind):
    """Return the released request as the settings of a later release, which has an `added` setting."""
    added_field = ("added", int, declare_setting(1, "Set a number"))
    settings_class = make_dataclass("Extended", [added_field], bases=(JOB_SPECS[kind].settings_class,), frozen=True)
    return settings_class(**RELEASED_VALUES[kind])


def test_new_setting_at_its_default_keeps_the_released_names(kind):
    request = json.dumps([kind, RELEASED_VALUES[kind], [], hash_path(TARGET)])
    expected = hashlib.sha256(request.encode()).hexdigest(), RELEASED_DIGESTS[kind]
    assert get_checkpoint_names(kind, JOB_SPECS[kind].settings_class(**RELEASED_VALUES[kind])) == expected
    assert get_checkpoint_names(kind, create_extended_settings(kind)) == expected


def test_requests_that_differ_in_one_setting_have_different_names(kind):
    settings = create_extended_settings(kind)
    changes = [{}, {"added": 2}, {"added": 3}, {"seed": 6}, {"rig": "room"}, {"perceptual": "other"}]
    names = [name for change in changes for name in get_checkpoint_names(kind, replace(settings, **change))]
    assert len(set(names)) == 2 * len(changes)


def test_omitted_settings_keep_the_released_names(kind):
    settings_class = JOB_SPECS[kind].settings_class
    omitted_names = ("denoising_steps", "text_guidance", "method")
    values = {name: value for name, value in RELEASED_VALUES[kind].items() if name not in omitted_names}
    expected = get_checkpoint_names(kind, settings_class(**RELEASED_VALUES[kind]))
    assert get_checkpoint_names(kind, settings_class(**values)) == expected
