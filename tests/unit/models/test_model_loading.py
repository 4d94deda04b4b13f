"""Which failures of a model loader are reported as user errors, and what a load logs."""

import logging
import shutil
from unittest.mock import Mock

import diffusers
import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import splatward
from helpers import tiny_models
from splatward.cli import main
from splatward.engine.device import select_model_device, select_model_dtype
from splatward.models import purifiers
from splatward.models.clip import load_clip
from splatward.models.editors import diffusers_adapter, load_editor
from splatward.models.inception import load_inception
from splatward.models.loading import load_pretrained
from splatward.models.owl_vit import load_detector
from splatward.models.sam.segmenter import load_segmenter
from splatward.models.vae_encoder import load_encoder
from splatward.models.vgg import load_vgg
from splatward_core.errors import ModelLoadError

HUB_NAME = "owner/model"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    directories = tiny_models.save_models(tmp_path_factory.mktemp("models"))
    return directories | {"vae": directories["editor"] / "vae"}


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def delete_file(path):
    path.unlink()


def delete_one_tensor(path):
    state_dict = {key: tensor.clone() for key, tensor in load_file(path).items()}
    state_dict.popitem()
    save_file(state_dict, path)


def write_empty_json_object(path):
    path.write_text("{}")


def assert_load_fails(load_model, path):
    with pytest.raises(ModelLoadError, match="does not hold") as raised:
        load_model(str(path))
    assert raised.value.__cause__ is not None


@pytest.mark.parametrize(
    ("load_model", "model", "filename", "damage_file"),
    [
        (load_encoder, "vae", DIFFUSERS_WEIGHTS, delete_file),
        (load_encoder, "vae", DIFFUSERS_WEIGHTS, truncate_file),
        (load_encoder, "vae", DIFFUSERS_WEIGHTS, delete_one_tensor),
        (load_encoder, "vae", "config.json", truncate_file),
        (load_clip, "clip", "model.safetensors", truncate_file),
        (load_clip, "clip", "tokenizer.json", delete_file),
        (load_clip, "clip", "tokenizer.json", truncate_file),
        (load_clip, "clip", "tokenizer.json", write_empty_json_object),
        (load_editor, "editor", f"unet/{DIFFUSERS_WEIGHTS}", delete_one_tensor),
        (purifiers.load_diffpure, "purifier", f"unet/{DIFFUSERS_WEIGHTS}", delete_one_tensor),
    ],
)
def test_damaged_model_raises_model_load_error(load_model, model, filename, damage_file, model_directories, tmp_path):
    directory = shutil.copytree(model_directories[model], tmp_path / model)
    damage_file(directory / filename)
    assert_load_fails(load_model, directory)


def test_damaged_bpe_vocabulary_raises_model_load_error(model_directories, tmp_path):
    directory = shutil.copytree(model_directories["clip"], tmp_path / "clip")
    (directory / "tokenizer.json").unlink()
    (directory / "vocab.json").write_text('{"a": 0, "b')
    (directory / "merges.txt").touch()
    assert_load_fails(load_clip, directory)


@pytest.mark.parametrize(
    ("load_model", "model"),
    [
        (load_encoder, "clip"),
        (load_vgg, "clip"),
        (load_inception, "clip"),
        (load_detector, "vae"),
        (load_editor, "sdedit"),
        (diffusers_adapter.load_sdedit, "editor"),
        (purifiers.load_upscaler, "purifier"),
    ],
)
def test_other_kind_of_model_raises_model_load_error(load_model, model, model_directories):
    assert_load_fails(load_model, model_directories[model])


@pytest.mark.parametrize("content", [b"", b"a", b"G1", b"hello", b"ply\n", b"PK\x03\x04"])
def test_damaged_sam_checkpoint_raises_model_load_error(content, tmp_path):
    (tmp_path / "sam.pth").write_bytes(content)
    assert_load_fails(load_segmenter, tmp_path / "sam.pth")


@pytest.mark.parametrize("checkpoint", [[1], {1: 2}, {"weight": torch.zeros(1)}])
def test_foreign_checkpoint_is_not_loaded_as_sam(checkpoint, tmp_path):
    torch.save(checkpoint, tmp_path / "sam.pth")
    assert_load_fails(load_segmenter, tmp_path / "sam.pth")


@pytest.mark.parametrize("error_class", [AttributeError, TypeError, KeyError, ValueError, RuntimeError, MemoryError])
@pytest.mark.parametrize("is_offline", [False, True])
def test_error_in_our_loader_propagates_without_a_download(error_class, is_offline, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
    load_model = Mock(side_effect=error_class("injected bug"))
    with pytest.raises(error_class, match="injected bug"):
        load_pretrained(load_model, HUB_NAME, "a model", [])
    load_model.assert_called_once_with(HUB_NAME, local_files_only=True)


def test_bug_after_a_cache_miss_propagates(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    load_model = Mock(side_effect=[FileNotFoundError(), TypeError("injected bug")])
    with pytest.raises(TypeError, match="injected bug"):
        load_pretrained(load_model, HUB_NAME, "a model", [])


def test_failed_import_within_diffusers_propagates(tmp_path):
    with pytest.raises(RuntimeError, match="Failed to import"):
        load_pretrained(lambda name, **options: diffusers._get_module("removed_module"), str(tmp_path), "a model", [])


def test_cache_miss_in_offline_mode_names_the_setting(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelLoadError, match="unset HF_HUB_OFFLINE"):
        load_pretrained(Mock(side_effect=FileNotFoundError()), HUB_NAME, "a model", [])


@pytest.fixture(params=[AttributeError, TypeError])
def injected_error_class(request, monkeypatch):
    """Make the construction of a VAE fail inside diffusers, as a change of its API would."""
    monkeypatch.setattr(diffusers.AutoencoderKL, "from_config", Mock(side_effect=request.param("injected bug")))
    load_encoder.cache_clear()
    return request.param


def test_python_api_raises_a_loader_bug_unchanged(injected_error_class, model_directories, scene, tmp_path):
    with pytest.raises(injected_error_class, match="injected bug"):
        splatward.protect(scene, tmp_path / "protected.ply", encoder=model_directories["vae"])


def test_cli_reports_a_loader_bug_as_an_internal_error(
    injected_error_class, model_directories, scene, tmp_path, capsys
):
    arguments = ["protect", scene, "-o", tmp_path / "protected.ply", "--encoder", model_directories["vae"]]
    assert main(list(map(str, arguments))) == 70
    assert f"internal error: {injected_error_class.__name__}('injected bug')" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("level", "expected"), [(logging.INFO, ["own", "later"]), (logging.DEBUG, ["library", "own", "later"])]
)
def test_only_library_logs_are_suppressed_above_debug_level(level, expected, caplog):
    library_logger = logging.getLogger("huggingface_hub.file_download")

    def load_model(name, **options):
        library_logger.warning("library")
        logging.getLogger("splatward.models").info("own")

    with caplog.at_level(level, "splatward"):
        load_pretrained(load_model, HUB_NAME, "a model", [])
    library_logger.warning("later")
    assert caplog.messages == expected


def test_load_is_logged_with_device_and_dtype(model_directories, caplog):
    load_encoder.cache_clear()
    with caplog.at_level(logging.INFO, "splatward"):
        load_encoder(str(model_directories["vae"]))
    device = select_model_device()
    assert f"Loading VAE {model_directories['vae']} on {device} in {select_model_dtype(device)}." in caplog.messages
