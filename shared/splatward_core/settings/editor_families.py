"""The families of AI editors that the `encoder` setting names. The editors of one family share a VAE."""

from collections.abc import Collection
from typing import NamedTuple

from .editors import EDITOR_SPECS, FLUX2_KLEIN, FLUX_KONTEXT, INSTRUCT_PIX2PIX, QWEN_IMAGE_EDIT


class EditorFamily(NamedTuple):
    """A VAE, and the editors that are built on it."""

    display_name: str
    # Those on Hugging Face that hold the VAE. The family's name means the first. Only the VAE is downloaded from it.
    repositories: tuple[str, ...]
    working_resolution: int  # pixels: the side of a square image of the size that the editors resize their input to


EDITOR_FAMILIES = {
    "sd1": EditorFamily(
        "Stable Diffusion 1", ("stabilityai/sd-vae-ft-mse", EDITOR_SPECS[INSTRUCT_PIX2PIX].repository), 512
    ),
    "sdxl": EditorFamily("SDXL", ("stabilityai/sdxl-vae",), 1024),
    "flux1": EditorFamily("FLUX.1", ("black-forest-labs/FLUX.1-schnell", EDITOR_SPECS[FLUX_KONTEXT].repository), 1024),
    "flux2": EditorFamily("FLUX.2", (EDITOR_SPECS[FLUX2_KLEIN].repository,), 1024),
    "qwen-image": EditorFamily("Qwen-Image", (EDITOR_SPECS[QWEN_IMAGE_EDIT].repository,), 1024),
}
ENCODER_ALIASES = {name: family.repositories[0] for name, family in EDITOR_FAMILIES.items()}


def select_editor_families(encoders: Collection[str]) -> dict[str, EditorFamily]:
    """Return the families that `encoders` name, by a repository or by the family's own name."""
    return {
        name: family
        for name, family in EDITOR_FAMILIES.items()
        if any(encoder in (name, *family.repositories) for encoder in encoders)
    }
