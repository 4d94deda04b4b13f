"""The layer of a render that holds everything but assets: its colors from the scene's engine, and its depth."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import bpy
import gpu
import numpy as np
from bpy.types import Depsgraph, Mesh, Object
from gpu.types import Buffer, GPUBatch, GPUFrameBuffer, GPUShader, GPUTexture
from gpu_extras.batch import batch_for_shader
from mathutils import Matrix

from .. import core
from ..data import render_scene
from ..data.render_scene import RenderView
from .splat_renderer import read_color_texture

_FILTER_RADIUS_PIXELS = 2  # how far the engines' pixel filter spreads a silhouette
_FAR_DEPTH = 1.0


class MeshLayer(NamedTuple):
    """Images with the bottom row first."""

    rgba: np.ndarray  # [H, W, 4] sRGB, with straight alpha
    depth: np.ndarray  # [H, W, 1] as in a depth buffer
    holdout_mask: np.ndarray  # [H, W, 1] where the nearest object hides what is behind it, and is not drawn itself


def _create_batch(mesh: Mesh, shader: GPUShader) -> GPUBatch:
    positions = np.empty((len(mesh.vertices), 3), np.float32)
    mesh.attributes["position"].data.foreach_get("vector", positions.ravel())
    triangles = np.empty((len(mesh.loop_triangles), 3), np.int32)
    mesh.loop_triangles.foreach_get("vertices", triangles.ravel())
    return batch_for_shader(shader, "TRIS", {"pos": positions}, indices=triangles)


def _draw_meshes(depsgraph: Depsgraph, view: RenderView) -> None:
    """Draw holdouts in white and the other meshes in black. Curves and text appear as instances of meshes."""
    shader = gpu.shader.from_builtin("UNIFORM_COLOR")
    batches: dict[int, GPUBatch] = {}
    gpu.matrix.load_projection_matrix(Matrix(view.projection.tolist()))
    world_to_view = Matrix(view.world_to_view.tolist())
    for instance in depsgraph.object_instances:
        obj = instance.object
        if obj.type != "MESH" or obj.hide_render or not obj.visible_camera or not len(obj.data.polygons):
            continue
        mesh_key = obj.data.as_pointer()
        if mesh_key not in batches:
            batches[mesh_key] = _create_batch(obj.data, shader)
        gpu.matrix.load_matrix(world_to_view @ instance.matrix_world)
        shader.bind()
        shader.uniform_float("color", [float(obj.is_holdout)] * 4)
        batches[mesh_key].draw(shader)


def _rasterize_depth(depsgraph: Depsgraph, view: RenderView) -> tuple[np.ndarray, np.ndarray]:
    """Return the depth buffer [H, W, 1] of the meshes, and their holdout mask [H, W, 1]."""
    size = (view.width, view.height)
    color_texture = GPUTexture(size, format="RGBA32F")
    depth_texture = GPUTexture(size, format="DEPTH_COMPONENT32F")
    framebuffer = GPUFrameBuffer(color_slots=color_texture, depth_slot=depth_texture)
    depth = np.full((view.height, view.width, 1), _FAR_DEPTH, np.float32)
    with framebuffer.bind(), gpu.matrix.push_pop(), gpu.matrix.push_pop_projection():
        gpu.state.blend_set("NONE")
        gpu.state.depth_test_set("LESS_EQUAL")
        gpu.state.depth_mask_set(True)
        try:
            framebuffer.clear(color=(0, 0, 0, 0), depth=_FAR_DEPTH)
            _draw_meshes(depsgraph, view)
        finally:
            gpu.state.depth_mask_set(False)
            gpu.state.depth_test_set("NONE")
        framebuffer.read_depth(0, 0, *size, data=Buffer("FLOAT", depth.size, depth.reshape(-1)))
    return depth, read_color_texture(color_texture)[..., :1] > 0


def _extend_silhouettes(depth: np.ndarray) -> np.ndarray:
    """Give the empty pixels around each mesh its depth, since anti-aliasing covers a part of them."""
    for _ in range(_FILTER_RADIUS_PIXELS):
        padded = np.pad(depth, ((1, 1), (1, 1), (0, 0)), "edge")
        row_minimum = np.minimum.reduce([padded[:-2], padded[1:-1], padded[2:]])
        minimum = np.minimum.reduce([row_minimum[:, :-2], row_minimum[:, 1:-1], row_minimum[:, 2:]])
        depth = np.where(depth < _FAR_DEPTH, depth, minimum)
    return depth


def render_mesh_layer(
    objects: Sequence[Object], camera_object: Object, view: RenderView, *, blocking: bool
) -> core.Coroutine[MeshLayer]:
    """Render `objects` at the current frame, with the scene's engine, lights and view transform."""
    context = bpy.context
    with (
        tempfile.TemporaryDirectory(prefix="splatward-") as directory,
        render_scene.hide_instanced_assets(objects),
        render_scene.open_scene_copy(context.scene, objects) as scene_copy,
    ):
        path = Path(directory, "meshes.png")
        scene_copy.camera = camera_object
        scene_copy.timeline_markers.clear()
        render = scene_copy.render
        render.filepath = str(path)
        render.film_transparent = True
        render_scene.set_file_format(render.image_settings, "PNG")
        render.image_settings.color_mode = "RGBA"
        render.image_settings.color_depth = "8"
        for view_layer in scene_copy.view_layers:
            view_layer.use = view_layer.name == context.view_layer.name

        view_layer = scene_copy.view_layers[context.view_layer.name]
        view_layer.update()
        depth, holdout_mask = _rasterize_depth(view_layer.depsgraph, view)
        yield from render_scene.run_blender_render(scene_copy, blocking=blocking)
        if not path.is_file():
            raise core.SplatwardError("The render of the meshes was cancelled, or failed: see the Info editor.")

        def read_layer() -> MeshLayer:
            rgba = core.images.decode_rgba_png(path.read_bytes())[::-1] / np.float32(255)
            return MeshLayer(rgba, _extend_silhouettes(depth), holdout_mask)

        return (yield from core.run_in_thread(read_layer))
