"""The time and the memory that an editor needs on given hardware, estimated before its weights are downloaded."""

from dataclasses import dataclass
from typing import NamedTuple

from . import editors
from .edit import EditorSettings
from .editors import EDITOR_SPECS, EditorSpec

_PEAK_THROUGHPUT_FRACTION = 0.7  # a network also spends time outside its matrix products
_NOMINAL_RESOLUTION = 512


@dataclass(frozen=True)
class Hardware:
    """What a backend has measured of its machine. The field names are sent."""

    has_gpu: bool
    memory_gb: float  # what can hold weights: the system's memory, plus that of a CUDA device
    teraflops: float  # of matrix products in the device's preferred precision, which InstructPix2Pix uses
    pipeline_teraflops: float  # likewise, in the precision of the other editors


class _PassCost(NamedTuple):
    """The operations of one denoiser pass: twice the active parameters for each token, plus the attention."""

    teraflops: float
    has_fixed_size: bool  # whether the pipeline resizes to a megapixel; otherwise the figure is for 512×512 px
    guidance_pass_count: int  # the passes of one step with a guidance scale above 1


_PASS_COSTS = {
    editors.INSTRUCT_PIX2PIX: _PassCost(1, has_fixed_size=False, guidance_pass_count=3),
    editors.FLUX2_KLEIN: _PassCost(18, has_fixed_size=False, guidance_pass_count=2),
    editors.FLUX_KONTEXT: _PassCost(165, has_fixed_size=True, guidance_pass_count=1),
    editors.QWEN_IMAGE_EDIT: _PassCost(165, has_fixed_size=True, guidance_pass_count=2),
}


def estimate_edit_teraflops(spec: EditorSpec, settings: EditorSettings) -> float:
    """Return the operations of one edit of a square view."""
    cost = _PASS_COSTS[spec.name]
    passes_per_step = cost.guidance_pass_count if settings.get_text_guidance(spec) > 1 else 1
    area_factor = 1 if cost.has_fixed_size else (settings.resolution / _NOMINAL_RESOLUTION) ** 2
    size_factor = spec.weights_gb / EDITOR_SPECS[spec.name].weights_gb
    return cost.teraflops * settings.get_denoising_steps(spec) * passes_per_step * area_factor * size_factor


def estimate_edit_seconds(spec: EditorSpec, settings: EditorSettings, hardware: Hardware) -> float:
    """Return the expected duration of one edit of a view."""
    teraflops = hardware.teraflops if spec.name == editors.INSTRUCT_PIX2PIX else hardware.pipeline_teraflops
    return estimate_edit_teraflops(spec, settings) / (_PEAK_THROUGHPUT_FRACTION * teraflops)


def describe_memory_shortage(spec: EditorSpec, memory_gb: float) -> str:
    """Return why a machine with `memory_gb` can't hold the model `spec`, or an empty string if it can."""
    # The need of a fine-tunable editor is that of its training, which the low-memory modes reduce.
    if spec.memory_gb <= memory_gb or spec.is_fine_tunable:
        return ""
    return (
        f"{spec.display_name} needs about {spec.memory_gb:.0f} GB of memory, and this machine has {memory_gb:.0f}"
        " GB: choose a smaller editor, run quantised weights with editor=comfyui, or use a larger backend."
    )
