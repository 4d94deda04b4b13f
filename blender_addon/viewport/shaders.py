"""The viewport's shaders. Gaussians are projected and blended by the backend's rules, which are gsplat's.

Blender compiles the GLSL in `shaders/` for OpenGL and Vulkan, and as C++ for Metal. Up to Blender 5.0, the last two
define each push constant as a macro. So resource names carry a prefix that nothing else may use: `u_` for push
constants and samplers, `in_` for vertex attributes, `v_` for interface members and `out_` for fragment outputs.
"""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import gpu
from gpu.types import GPUShader

from .overlay import HIDDEN_MARK, TINT_WEIGHT, TINTED_MARK

logger = logging.getLogger(__name__)

GAUSSIANS_PER_INSTANCE = 1024  # an instance of the batch for each Gaussian would be slow

_SOURCE_DIRECTORY = Path(__file__).with_name("shaders")


class ShaderCompileError(Exception):
    """Blender could not compile a shader for this GPU backend."""


@dataclass(frozen=True, eq=False)
class ShaderSpec:
    """A shader's sources and resources. Each mapping goes from a resource's name to its type."""

    interface_name: str
    vertex_source: str
    fragment_source: str
    smooth_varyings: Mapping[str, str]
    flat_varyings: Mapping[str, str]
    samplers: Sequence[str]
    push_constants: Mapping[str, str]


def _read_source(file_name: str) -> str:
    return (_SOURCE_DIRECTORY / file_name).read_text("utf-8")


_SPLAT_HEADER = f"""\
#define GAUSSIANS_PER_INSTANCE {GAUSSIANS_PER_INSTANCE}
#define TINTED_MARK {TINTED_MARK:.1f}
#define HIDDEN_MARK {HIDDEN_MARK:.1f}
#define TINT_WEIGHT {TINT_WEIGHT}
{_read_source("splat_common.glsl")}"""

SPLAT_SHADER = ShaderSpec(
    interface_name="SplatInterface",
    vertex_source=_SPLAT_HEADER + _read_source("splat_vertex.glsl"),
    fragment_source=_SPLAT_HEADER + _read_source("splat_fragment.glsl"),
    smooth_varyings={"v_offset_sigmas": "VEC2"},
    flat_varyings={"v_splat_color": "VEC4", "v_depth": "FLOAT"},
    samplers=("u_gaussians", "u_objects", "u_sort_order", "u_scene_depth", "u_marks"),
    push_constants={"u_projection": "MAT4", "u_viewport_size": "VEC2", "u_gaussian_count": "INT"},
)
COMPOSITE_SHADER = ShaderSpec(
    interface_name="CompositeInterface",
    vertex_source=_read_source("composite_vertex.glsl"),
    fragment_source=_read_source("composite_fragment.glsl"),
    smooth_varyings={"v_uv": "VEC2"},
    flat_varyings={},
    samplers=("u_result", "u_original"),
    push_constants={"u_background": "VEC3", "u_split": "FLOAT", "u_gain": "FLOAT"},
)


@functools.cache
def _compile_shader(spec: ShaderSpec) -> GPUShader | None:
    """Return the shader, or None if it fails. A failure is cached too, so that no redraw repeats it."""
    interface = gpu.types.GPUStageInterfaceInfo(spec.interface_name)
    for name, type_name in spec.smooth_varyings.items():
        interface.smooth(type_name, name)
    for name, type_name in spec.flat_varyings.items():
        interface.flat(type_name, name)
    info = gpu.types.GPUShaderCreateInfo()
    info.vertex_in(0, "VEC3", "in_corner")
    info.vertex_out(interface)
    info.fragment_out(0, "VEC4", "out_color")
    for slot, name in enumerate(spec.samplers):
        info.sampler(slot, "FLOAT_2D", name)
    for name, type_name in spec.push_constants.items():
        info.push_constant(type_name, name)
    info.vertex_source(spec.vertex_source)
    info.fragment_source(spec.fragment_source)
    try:
        return gpu.shader.create_from_info(info)
    except Exception:  # Blender raises the base class, and prints the compiler's log to the console.
        logger.warning("The shader with the interface %s failed to compile.", spec.interface_name, exc_info=True)
        return None


def get_shader(spec: ShaderSpec) -> GPUShader:
    """Return the compiled shader, or raise `ShaderCompileError`."""
    shader = _compile_shader(spec)
    if shader is None:
        raise ShaderCompileError(f"The splat shader failed to compile on {gpu.platform.backend_type_get()}")
    return shader
