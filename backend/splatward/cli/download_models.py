"""The `fetch` command, which downloads the default models before their first use."""

from collections.abc import Callable

from splatward_core import EditSettings, ProtectSettings

from ..models.editors import describe_editor, load_editor
from ..models.owl_vit import load_detector
from ..models.sam.sam2 import load_any_segmenter
from ..models.sam.segmenter import load_segmenter
from ..models.vae_encoder import load_encoder
from ..models.vgg import load_vgg
from ..rendering.warm_up import compile_kernels
from .console import print_lines


def download_models(*, include_editing: bool) -> None:
    """Download each default model. It is also loaded once, which verifies that its files are complete."""
    loaders: dict[str, Callable[[str], object]] = {
        ProtectSettings.encoder[0]: load_encoder,
        EditSettings.perceptual: load_vgg,
    }
    if include_editing:
        loaders[EditSettings.sam] = load_any_segmenter
        loaders[ProtectSettings.sam] = load_segmenter
        loaders[EditSettings.detector] = load_detector
        loaders[EditSettings.editor] = load_editor
        print_lines(describe_editor(EditSettings(), edit_count=1))
    for name, load_model in loaders.items():
        print_lines(f"Fetching {name}")
        load_model(name)
    compile_kernels()  # Otherwise the first job would wait for them.
    print_lines("The models are on this disk.")
