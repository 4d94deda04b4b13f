"""The shaders are portable to Vulkan and Metal, and the viewport falls back to points if one fails."""

import dataclasses
import re
from unittest.mock import MagicMock

import bpy
import gpu
import numpy as np
import pytest
from bpy_helpers import list_label_texts
from offscreen import add_camera_for, draw_viewport

SIZE = 160, 120
SHADER_NAMES = ["SPLAT_SHADER", "COMPOSITE_SHADER"]
DECLARATION = re.compile(r"\b(?:void|bool|u?int|float|[biu]?vec[234]|mat[234])\s+(\w+)")
RESOURCE_NAME = re.compile(r"\b(?:u|v|in|out)_\w+")

# These are legal identifiers in GLSL, but keywords, types or macros of C++, Metal or Blender's mtl_shader_defines.msl.
METAL_RESERVED_NAMES = """
    alignas alignof and auto bitand bitor catch char compl constexpr decltype delete explicit export friend mutable new
    noexcept not nullptr operator or private protected register signed static_assert throw try typeid typename virtual
    xor constant device fragment kernel thread threadgroup vertex access array metal sampler texture uchar ushort ulong
    half2 half3 half4 float2 float3 float4 int2 int3 int4 vec st select mod equal level bias depth2D texture2 texture3
    global_uniforms THD OUT MTLBOOL
"""

# Blender translates GLSL for Metal by text substitution, which mishandles or forbids these.
METAL_UNSAFE_SYNTAX = {
    "an output parameter": r"out\s+\w+\s+\w+",
    "an array constructor": r"\]\s*\(",
    "a matrix constructor": r"\bmat[234](x[234])?\s*\(",
    "a global constant": r"^const\b",
    "discard, which is a macro": r"\bdiscard\b",
    "an stpq swizzle": r"\.[stpq]{1,4}\b",
}


@pytest.fixture(params=SHADER_NAMES)
def spec(request, addon):
    return getattr(addon.viewport.shaders, request.param)


def get_source(spec):
    return spec.vertex_source + spec.fragment_source


def get_declared_names(spec):
    return set(DECLARATION.findall(re.sub(r"/\*.*?\*/", "", get_source(spec))))


def get_resource_names(spec):
    return {*spec.push_constants, *spec.samplers, *spec.smooth_varyings, *spec.flat_varyings, "in_corner", "out_color"}


def test_every_shader_is_checked(addon):
    names = [
        name
        for name, value in vars(addon.viewport.shaders).items()
        if isinstance(value, addon.viewport.shaders.ShaderSpec)
    ]
    assert names == SHADER_NAMES


def test_every_resource_has_a_reserved_prefix(spec):
    assert set(RESOURCE_NAME.findall(get_source(spec))) == get_resource_names(spec)


def test_no_declaration_shadows_a_resource(spec):
    assert "main" in get_declared_names(spec)
    assert get_declared_names(spec) & {*get_resource_names(spec), spec.interface_name} == set()


def test_no_name_is_reserved_in_metal(spec):
    assert (get_declared_names(spec) | get_resource_names(spec)) & set(METAL_RESERVED_NAMES.split()) == set()


def test_no_syntax_is_unsafe_in_metal(spec):
    assert [name for name, pattern in METAL_UNSAFE_SYNTAX.items() if re.search(pattern, get_source(spec), re.M)] == []


def test_splats_are_drawn_by_the_requested_gpu_backend(ball, addon, pytestconfig):
    expected_backend = pytestconfig.getoption("gpu_backend")
    if not expected_backend:
        pytest.skip("needs --gpu-backend")
    assert draw_viewport(addon, add_camera_for(addon, ball), SIZE).any()
    assert (gpu.platform.backend_type_get(), addon.viewport.draw_handler.get_fallback_message()) == (
        expected_backend,
        "",
    )


@pytest.fixture(params=SHADER_NAMES)
def invalid_shader(request, addon, monkeypatch):
    spec = dataclasses.replace(
        getattr(addon.viewport.shaders, request.param), fragment_source="void main() { undeclared; }"
    )
    monkeypatch.setattr(addon.viewport.shaders, request.param, spec)


def test_points_are_drawn_if_a_shader_fails(ball, addon, invalid_shader):
    camera = add_camera_for(addon, ball)
    fallback_image = draw_viewport(addon, camera, SIZE)
    bpy.context.scene.splatward.view.mode = "POINTS"
    assert fallback_image.any()
    assert np.array_equal(fallback_image, draw_viewport(addon, camera, SIZE))


def test_the_panel_reports_a_shader_failure(ball, addon, invalid_shader, draw_ui):
    draw_viewport(addon, add_camera_for(addon, ball), SIZE)
    text = " ".join(list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_main)))
    assert f"failed to compile on {gpu.platform.backend_type_get()}, so assets are drawn as points" in text


def test_a_failed_shader_is_not_compiled_on_every_redraw(ball, addon, invalid_shader, monkeypatch):
    camera = add_camera_for(addon, ball)
    draw_viewport(addon, camera, SIZE)
    mock_gpu = MagicMock()
    monkeypatch.setattr(addon.viewport.shaders, "gpu", mock_gpu)
    draw_viewport(addon, camera, SIZE)
    mock_gpu.shader.create_from_info.assert_not_called()


def test_assets_larger_than_a_texture_are_reported(ball, addon, monkeypatch):
    monkeypatch.setattr(addon.viewport.splat_renderer, "fits_in_atlas", lambda instances: False)
    draw_viewport(addon, add_camera_for(addon, ball), SIZE)
    assert "maximum texture size" in addon.viewport.draw_handler.get_fallback_message()


def test_splats_are_drawn_if_blender_cannot_read_the_depth_buffer(ball, addon, monkeypatch):
    camera = add_camera_for(addon, ball)
    expected_image = draw_viewport(addon, camera, SIZE)
    mock_state = MagicMock(wraps=gpu.state)
    mock_state.active_framebuffer_get.return_value = MagicMock()
    monkeypatch.setattr(gpu, "state", mock_state)
    assert np.array_equal(draw_viewport(addon, camera, SIZE, depth=0.0), expected_image)
