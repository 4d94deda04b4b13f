"""FLUX.2 klein, FLUX.1 Kontext and Qwen-Image-Edit, on small random weights of their real pipeline classes."""

import functools
import json
import shutil
from unittest.mock import Mock

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import splatward
from helpers.tiny_pipelines import save_pipeline
from splatward.models import editors
from splatward.models.editors import SamplingConfig, identify_editor, load_editor, pipeline_editors, requirements
from splatward_core import Cancelled, SplatwardError
from splatward_core.settings.edit import EditorSettings
from splatward_core.settings.editor_costs import estimate_edit_teraflops
from splatward_core.settings.editors import EDITOR_SPECS

PIXELS = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
IMAGE = torch.from_numpy(PIXELS) / 255
CONFIG = SamplingConfig(2, 2.0, 1.5)
PROMPT = "make it bronze"


@pytest.fixture(scope="module")
def get_directory(tmp_path_factory):
    """Return a function that maps a short name to the directory of its tiny pipeline."""
    parent_directory = tmp_path_factory.mktemp("pipelines")
    return functools.cache(lambda name: str(save_pipeline(name, parent_directory)))


@pytest.fixture
def small_qwen_images(monkeypatch):
    """Make Qwen's pipeline work at 64 px and not at a megapixel, which takes seconds."""
    module = diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus
    calculate_dimensions = module.calculate_dimensions
    monkeypatch.setattr(module, "calculate_dimensions", lambda area, ratio: calculate_dimensions(64**2, ratio))


def run_pipeline(pipeline_class, directory, **arguments):
    pipeline = pipeline_class.from_pretrained(directory, torch_dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(3)
    return pipeline(prompt=PROMPT, num_inference_steps=2, guidance_scale=2.0, generator=generator, **arguments).images[
        0
    ]


def test_klein_equals_its_pipeline(get_directory):
    directory = get_directory("flux2-klein")
    images = [Image.fromarray(PIXELS), Image.fromarray(PIXELS[::-1])]
    expected = np.array(run_pipeline(diffusers.Flux2KleinPipeline, directory, image=images))
    actual = load_editor(directory).edit_image(IMAGE, PROMPT, 3, CONFIG, reference=IMAGE.flip(0))
    assert expected.std() > 5
    np.testing.assert_array_equal((255 * actual).round(), expected)


def test_kontext_equals_its_pipeline_at_the_trained_size_of_the_same_shape(get_directory):
    directory = get_directory("flux-kontext")
    size = {"width": 1248, "height": 832, "max_area": 1248 * 832}
    output = run_pipeline(diffusers.FluxKontextPipeline, directory, image=Image.fromarray(PIXELS), **size)
    expected = np.array(output.resize((96, 64), Image.Resampling.BICUBIC))
    actual = load_editor(directory).edit_image(IMAGE, PROMPT, 3, CONFIG)
    assert expected.std() > 5
    np.testing.assert_allclose(255 * actual, expected, atol=1.5)


def test_qwen_depends_on_each_argument(get_directory, small_qwen_images):
    editor = load_editor(get_directory("qwen-image-edit"))
    arguments = {"image": IMAGE, "prompt": PROMPT, "seed": 3, "config": CONFIG}
    expected = editor.edit_image(**arguments)
    assert expected.shape == IMAGE.shape
    assert editor.edit_image(**arguments).equal(expected)
    changes = {"image": 1 - IMAGE, "prompt": "a", "seed": 4, "config": SamplingConfig(2, 9, 1.5), "reference": IMAGE}
    assert [
        name for name, value in changes.items() if editor.edit_image(**arguments | {name: value}).equal(expected)
    ] == []


@pytest.mark.parametrize("name", ["flux2-klein", "flux-kontext", "qwen-image-edit"])
def test_short_name_loads_from_the_cache_without_a_connection(name, get_directory, tmp_path, monkeypatch):
    commit_hash = "a" * 40
    repository_directory = tmp_path / f"models--{EDITOR_SPECS[name].repository.replace('/', '--')}"
    shutil.copytree(get_directory(name), repository_directory / "snapshots" / commit_hash)
    (repository_directory / "refs").mkdir()
    (repository_directory / "refs/main").write_text(commit_hash)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_editor(name).spec == EDITOR_SPECS[name]


@pytest.mark.parametrize("shape", [(16, 9, 3), (70, 45, 3), (5, 600, 3), (1024, 3, 3)])
def test_klein_accepts_sizes_that_its_pipeline_refuses(shape, get_directory):
    assert load_editor(get_directory("flux2-klein")).edit_image(torch.ones(shape), PROMPT, 0, CONFIG).shape == shape


def test_edit_can_be_cancelled_between_steps(get_directory):
    on_step = Mock(side_effect=[None, Cancelled])
    with pytest.raises(Cancelled):
        load_editor(get_directory("flux2-klein")).edit_image(IMAGE, PROMPT, 0, SamplingConfig(9, 1, 1), on_step=on_step)


@pytest.mark.parametrize(("is_distilled", "expected"), [(True, (4, 1.0)), (False, (50, 4.0))])
def test_klein_defaults_depend_on_its_distillation(is_distilled, expected, tmp_path):
    index = {"_class_name": "Flux2KleinPipeline", "is_distilled": is_distilled}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    spec = identify_editor(str(tmp_path))
    assert (spec.denoising_steps, spec.text_guidance) == expected


def test_unsupported_method_is_refused_before_the_weights_are_read(get_directory, scene, tmp_path):
    shutil.copy(f"{get_directory('flux2-klein')}/model_index.json", tmp_path)
    with pytest.raises(SplatwardError, match=r"which FLUX\.2 klein does not support"):
        splatward.edit(scene, tmp_path / "out.ply", prompt=PROMPT, editor=tmp_path, method="paper")


@pytest.mark.network
def test_edit_runs_with_the_default_method(get_directory, scene, tmp_path):
    settings = {
        "editor": get_directory("flux2-klein"),
        "resolution": 32,
        "views": 2,
        "update_steps": 3,
        "rig": "object",
    }
    splatward.edit(scene, tmp_path / "out.ply", prompt=PROMPT, **settings)
    original, edited = (splatward.read_splats(path).base_colors for path in (scene, tmp_path / "out.ply"))
    assert np.abs(edited[: len(original)] - original).max() > 0


@pytest.mark.parametrize(("memory_gb", "expected_error"), [(100, Cancelled), (32, SplatwardError)])
def test_requirements_are_stated_before_the_download(memory_gb, expected_error, scene, tmp_path, monkeypatch):
    monkeypatch.setattr(requirements, "get_memory_gb", lambda device: memory_gb)
    monkeypatch.setattr(editors, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(editors, "load_editor", Mock(side_effect=Cancelled))
    statuses = []
    with pytest.raises(SplatwardError) as error:
        splatward.candidates(
            scene, tmp_path, prompt=PROMPT, editor="flux-kontext", rig="object", progress=statuses.append
        )
    assert error.type is Cancelled if expected_error is Cancelled else "this machine has 32 GB" in str(error.value)
    notice = statuses[-1].notices[-1]
    assert all(phrase in notice for phrase in ("34 GB of weights", "38 GB of memory", "Non-Commercial", "of this job"))


def test_estimated_operations_match_a_count_on_the_real_architecture():
    from torch.utils.flop_counter import FlopCounterMode

    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        # One block of each kind is counted, since the model has 19 and 38 of equal cost.
        transformer = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1)
        transformer(
            hidden_states=torch.empty(1, 2 * 4096, 64),
            encoder_hidden_states=torch.empty(1, 512, 4096),
            pooled_projections=torch.empty(1, 768),
            timestep=torch.empty(1),
            img_ids=torch.empty(2 * 4096, 3),
            txt_ids=torch.empty(512, 3),
        )
    expected = counter.get_total_flops() / 2 * (19 + 38) / 1e12
    actual = estimate_edit_teraflops(EDITOR_SPECS["flux-kontext"], EditorSettings(denoising_steps=1))
    assert actual == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("free_gb", "expected_call"),
    [(24, "to"), (16, "enable_model_cpu_offload"), (8, "enable_sequential_cpu_offload")],
)
def test_small_cuda_device_gets_an_offloaded_pipeline(free_gb, expected_call, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gb * 1e9, 0))
    network = torch.nn.Linear(2_000_000_000, 1, device="meta")  # 8 GB
    pipeline = Mock(components={"transformer": network, "text_encoder": network, "tokenizer": object()})
    pipeline_editors.move_pipeline(pipeline, torch.device("cuda"))
    assert [call[0] for call in pipeline.method_calls] == [expected_call]
