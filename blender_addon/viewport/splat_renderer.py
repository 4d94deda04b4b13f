"""Draws assets as splats into an offscreen image, occluded by the scene's meshes, and blends that over the viewport."""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import gpu
import numpy as np
from gpu.types import GPUBatch, GPUTexture
from gpu_extras.batch import batch_for_shader
from mathutils import Matrix

from . import shaders
from .depth_sort import DepthSorter
from .overlay import TINT_COLOR, Marks, Overlay, create_mark_texture
from .shaders import GAUSSIANS_PER_INSTANCE
from .texture_packing import PackedAsset, create_texture

_MAX_CACHED_VIEWS = 8  # one for each viewport, and for each side of a comparison
_QUAD_INDICES = (0, 1, 2, 2, 1, 3)
_FULLSCREEN_TRIANGLE = [(-1, -1, 0), (3, -1, 0), (-1, 3, 0)]

# The texels of one row of `u_objects`.
_MODEL_VIEW_COLUMNS = slice(0, 4)
_VIEW_TO_SH_COLUMNS = slice(4, 7)
_ATLAS_INFO = 7
_COLOR_MATRIX_ROWS = slice(8, 11)
_TINT = 11
_TEXELS_PER_OBJECT = 12


class PackedInstance(NamedTuple):
    """An asset to draw, and its transform."""

    asset: PackedAsset
    object_to_world: np.ndarray  # [4, 4]
    overlay: Overlay | None = None


@dataclass
class _ViewCache:
    """The sort order and the latest image of some assets in one viewport."""

    sorter: DepthSorter
    image: GPUTexture | None = None
    image_key: object = None  # everything that `image` depends on


@functools.lru_cache(maxsize=_MAX_CACHED_VIEWS)
def _get_view_cache(viewport_id: int, assets: tuple[PackedAsset, ...]) -> _ViewCache:
    return _ViewCache(DepthSorter(assets))


def create_atlas_texture(atlas_assets: tuple[PackedAsset, ...]) -> GPUTexture:
    """Return one texture with the rows of every asset."""
    if len(atlas_assets) == 1:
        return create_texture(atlas_assets[0].texels)
    return create_texture(np.concatenate([asset.texels for asset in atlas_assets]))


_get_atlas_texture = functools.lru_cache(maxsize=1)(create_atlas_texture)


def fits_in_atlas(instances: Sequence[PackedInstance]) -> bool:
    """Return whether the GPU supports a texture that holds the assets of all `instances`."""
    assets = {instance.asset for instance in instances}
    return sum(len(asset.texels) for asset in assets) <= gpu.capabilities.max_texture_size_get()


@functools.cache
def _get_quad_batch() -> GPUBatch:
    """Return GAUSSIANS_PER_INSTANCE quads. The z of each corner is the index of its quad."""
    corners = [(x, y, index) for index in range(GAUSSIANS_PER_INSTANCE) for x in (-1, 1) for y in (-1, 1)]
    first_corner_indices = np.arange(0, len(corners), 4)
    triangles = (first_corner_indices[:, None] + _QUAD_INDICES).reshape(-1, 3).astype(np.int32)
    shader = shaders.get_shader(shaders.SPLAT_SHADER)
    return batch_for_shader(shader, "TRIS", {"in_corner": np.array(corners, np.float32)}, indices=triangles)


def create_object_table(
    instances: Sequence[PackedInstance], atlas_assets: tuple[PackedAsset, ...], world_to_view: np.ndarray
) -> np.ndarray:
    """Return the texels [instances, _TEXELS_PER_OBJECT, 4] of `u_objects`."""
    table = np.zeros((len(instances), _TEXELS_PER_OBJECT, 4), np.float32)
    for row, (asset, object_to_world, overlay) in zip(table, instances, strict=True):
        model_view = world_to_view @ object_to_world
        u, _, vh = np.linalg.svd(model_view[:3, :3])
        first_atlas_row = sum(len(other.texels) for other in atlas_assets[: atlas_assets.index(asset)])
        row[_MODEL_VIEW_COLUMNS] = model_view.T
        row[_VIEW_TO_SH_COLUMNS, :3] = u @ vh  # the rotation's rows are the columns of its inverse
        row[_ATLAS_INFO] = (first_atlas_row, asset.texels_per_gaussian, asset.sh_basis_count, asset.antialiased)
        row[_COLOR_MATRIX_ROWS, :3] = overlay.color_matrix if overlay else np.eye(3)
        row[_TINT] = (*TINT_COLOR, bool(overlay and overlay.marks))
    return table


def get_depth_planes(object_table: np.ndarray) -> np.ndarray:
    """Return the planes [instances, 4] that map each instance's positions to depths."""
    return -object_table[:, _MODEL_VIEW_COLUMNS, 2]  # The camera looks along -z.


def _read_scene_depth() -> np.ndarray:
    """Return the depth buffer [H, W, 1] of the viewport."""
    left, bottom, width, height = gpu.state.viewport_get()
    # On Vulkan, Blender 4.3's read_depth writes nothing for a depth-stencil buffer, so start at the far plane.
    scene_depth = np.ones((height, width, 1), np.float32)
    buffer = gpu.types.Buffer("FLOAT", scene_depth.size, scene_depth.reshape(-1))
    gpu.state.active_framebuffer_get().read_depth(left, bottom, width, height, data=buffer)
    return scene_depth


def draw_offscreen(
    atlas: GPUTexture,
    object_table: np.ndarray,
    sort_order: GPUTexture,
    gaussian_count: int,
    projection: Matrix,
    scene_depth: np.ndarray,
    marks: Marks | None = None,
) -> GPUTexture:
    """Return a premultiplied sRGB image of the Gaussians in front of `scene_depth` [H, W, 1], under ALPHA_PREMULT."""
    height, width = scene_depth.shape[:2]
    textures = {
        "u_gaussians": atlas,
        "u_objects": create_texture(object_table),
        "u_sort_order": sort_order,
        "u_scene_depth": create_texture(scene_depth),
        "u_marks": marks.texture if marks else create_mark_texture(np.zeros(1)),
    }
    # With 16 bits, the rounding errors of a hundred faint layers add up to one or two 8-bit levels.
    image = GPUTexture((width, height), format="RGBA32F")
    framebuffer = gpu.types.GPUFrameBuffer(color_slots=image)
    shader = shaders.get_shader(shaders.SPLAT_SHADER)
    with framebuffer.bind():
        framebuffer.clear(color=(0, 0, 0, 0))
        shader.bind()
        for name, texture in textures.items():
            shader.uniform_sampler(name, texture)
        shader.uniform_float("u_projection", projection)
        shader.uniform_float("u_viewport_size", (width, height))
        shader.uniform_int("u_gaussian_count", gaussian_count)
        _get_quad_batch().draw_instanced(shader, instance_count=gaussian_count // GAUSSIANS_PER_INSTANCE + 1)
    return image


def read_color_texture(texture: GPUTexture) -> np.ndarray:
    """Return the pixels [H, W, 4] of a float `texture`, bottom row first."""
    pixels = np.zeros((texture.height, texture.width, 4), np.float32)
    buffer = gpu.types.Buffer("FLOAT", pixels.size, pixels.reshape(-1))
    framebuffer = gpu.types.GPUFrameBuffer(color_slots=texture)
    with framebuffer.bind():
        framebuffer.read_color(0, 0, texture.width, texture.height, 4, 0, "FLOAT", data=buffer)
    return pixels


def _render_offscreen(
    instances: Sequence[PackedInstance],
    atlas_assets: tuple[PackedAsset, ...],
    scene_depth: np.ndarray,
    viewport_id: int,
) -> GPUTexture:
    """Return a premultiplied sRGB image of `instances`."""
    projection = gpu.matrix.get_projection_matrix()
    object_table = create_object_table(instances, atlas_assets, np.array(gpu.matrix.get_model_view_matrix()))
    cache = _get_view_cache(viewport_id, tuple(instance.asset for instance in instances))
    sort_order = cache.sorter.update_texture(get_depth_planes(object_table))

    # Blender redraws a still viewport several times, for temporal anti-aliasing.
    marks = next((overlay.marks for _, _, overlay in instances if overlay), None)
    depth_key = (scene_depth.shape, zlib.crc32(scene_depth.data))
    image_key = (object_table.tobytes(), np.array(projection).tobytes(), depth_key, sort_order, marks)
    if image_key == cache.image_key:
        return cache.image

    atlas = _get_atlas_texture(atlas_assets)
    cache.image = draw_offscreen(
        atlas, object_table, sort_order, cache.sorter.gaussian_count, projection, scene_depth, marks
    )
    cache.image_key = image_key
    return cache.image


def draw_splats(
    instances: Sequence[PackedInstance],
    original_instances: Sequence[PackedInstance],
    *,
    background: Sequence[float],
    split: float,
    gain: float,
    viewport_id: int,
) -> None:
    """Blend `instances` over the active framebuffer, whose `background` color is in sRGB.

    If `split` is positive, that fraction of the width shows `original_instances`. If `gain` is positive, the difference
    between the two images is shown, multiplied by it.
    """
    scene_depth = _read_scene_depth()
    atlas_assets = tuple(sorted({instance.asset for instance in (*instances, *original_instances)}, key=id))
    gpu.state.blend_set("ALPHA_PREMULT")
    result_image = _render_offscreen(instances, atlas_assets, scene_depth, viewport_id)
    original_image = result_image
    if original_instances:
        original_image = _render_offscreen(original_instances, atlas_assets, scene_depth, viewport_id)

    shader = shaders.get_shader(shaders.COMPOSITE_SHADER)
    shader.bind()
    shader.uniform_sampler("u_result", result_image)
    shader.uniform_sampler("u_original", original_image)
    shader.uniform_float("u_background", background)
    shader.uniform_float("u_split", split)
    shader.uniform_float("u_gain", gain)
    batch_for_shader(shader, "TRIS", {"in_corner": _FULLSCREEN_TRIANGLE}).draw(shader)
    gpu.state.blend_set("NONE")


def release_textures() -> None:
    """Free the GPU memory of the atlas, the sort orders and the offscreen images."""
    _get_atlas_texture.cache_clear()
    _get_view_cache.cache_clear()
