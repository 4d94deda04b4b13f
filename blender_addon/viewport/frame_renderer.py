"""Renders frames at the output size: assets with the viewport's shader, and the rest with the scene's engine."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import bpy
import gpu
import numpy as np
from bpy.types import Object
from gpu.types import GPUTexture
from mathutils import Matrix

from .. import core
from ..data import asset, render_scene
from ..data.render_scene import RenderView
from ..data.snapshot import DeferredSnapshot
from . import shaders, splat_renderer
from .depth_sort import sort_back_to_front
from .mesh_layer import MeshLayer, render_mesh_layer
from .splat_renderer import PackedInstance
from .texture_packing import PackedAsset, create_texture

_CONTEXT_RENDER_SIZE = 4  # the smallest that Blender allows


@functools.cache
def initialize_gpu() -> None:
    """Create a drawing context if Blender has no window."""
    if not bpy.app.background:
        return
    if hasattr(gpu, "init"):
        gpu.init()
        return
    # Before Blender 5.2, only a render creates one.
    camera = bpy.data.cameras.new("context")
    with render_scene.open_scene_copy(bpy.context.scene) as scene:
        scene.camera = bpy.data.objects.new("context", camera)
        scene.render.engine = "BLENDER_WORKBENCH"
        scene.render.resolution_x = _CONTEXT_RENDER_SIZE
        scene.render.resolution_y = _CONTEXT_RENDER_SIZE
        scene.render.resolution_percentage = 100
        bpy.ops.render.render(scene=scene.name)
    bpy.data.cameras.remove(camera)


def _check_gpu(view: RenderView) -> None:
    initialize_gpu()
    max_side = gpu.capabilities.max_texture_size_get()
    max_pixel_count = core.images.MAX_IMAGE_PIXEL_COUNT
    if max(view.width, view.height) > max_side or view.width * view.height > max_pixel_count:
        raise core.SplatwardError(
            f"The output size is {view.width}×{view.height}, and the limit is {max_side} pixels a side and"
            f" {max_pixel_count // 10**6} megapixels: lower the resolution."
        )
    try:
        shaders.get_shader(shaders.SPLAT_SHADER)
    except shaders.ShaderCompileError as error:
        raise core.SplatwardError(f"{error}: press Render as Splats, and render with EEVEE or Cycles.") from error


def _composite_meshes(splats: np.ndarray, front_splats: np.ndarray, meshes: MeshLayer) -> np.ndarray:
    """Blend `meshes` between the premultiplied images [H, W, 4] of all Gaussians, and of those in front of a mesh."""
    coverage = meshes.rgba[..., 3:]
    opaque_meshes = np.concatenate([meshes.rgba[..., :3], np.ones_like(coverage)], axis=2)
    covered = front_splats + (1 - front_splats[..., 3:]) * opaque_meshes
    uncovered = np.where(meshes.holdout_mask, front_splats, splats)
    return coverage * covered + (1 - coverage) * uncovered


def _apply_background(rgba: np.ndarray, background: Sequence[float] | None) -> np.ndarray:
    if background is None:
        return core.images.unpremultiply_alpha(rgba)
    return rgba[..., :3] + (1 - rgba[..., 3:]) * np.array(background, np.float32)


class FrameRenderer:
    """Renders frames of the current scene. It reads and uploads each asset once, for all frames."""

    def __init__(self, background: Sequence[float] | None, *, blocking: bool) -> None:
        """`background` is an sRGB color, or None for transparency."""
        self.has_drawn_asset = False
        self._background = background
        self._blocking = blocking
        self._packed_assets: dict[int, PackedAsset] = {}  # by the mesh's session_uid
        self._atlas_assets: tuple[PackedAsset, ...] = ()
        self._atlas: GPUTexture | None = None

    def _pack_asset(self, asset_object: Object) -> core.Coroutine[None]:
        """Pack the asset without the tint of its selection, which the viewport's copy has."""
        mesh_uid = asset_object.data.session_uid
        with DeferredSnapshot(bpy.context, asset_object) as deferred_snapshot:
            snapshot = yield from deferred_snapshot.read()
        snapshot = replace(snapshot, object_to_output=np.eye(4), selection_mask=np.zeros_like(snapshot.selection_mask))
        self._packed_assets[mesh_uid] = yield from core.run_in_thread(lambda: PackedAsset.from_snapshot(snapshot))

    def _list_instances(self, frame: int) -> core.Coroutine[list[PackedInstance]]:
        while True:  # Packing yields, after which the objects must be found again.
            if bpy.context.scene.frame_current != frame:
                bpy.context.scene.frame_set(frame)
            instances = render_scene.list_rendered_assets(bpy.context)
            assets = [self._packed_assets.get(instance.asset_object.data.session_uid) for instance in instances]
            if None not in assets:
                return [
                    PackedInstance(packed_asset, instance.object_to_world)
                    for packed_asset, instance in zip(assets, instances, strict=True)
                    if packed_asset
                ]
            yield from self._pack_asset(instances[assets.index(None)].asset_object)

    def _update_atlas(self, instances: Sequence[PackedInstance]) -> None:
        assets = tuple(dict.fromkeys(instance.asset for instance in instances))
        if set(assets) <= set(self._atlas_assets):
            return
        if not splat_renderer.fits_in_atlas(instances):
            raise core.SplatwardError("The assets exceed the GPU's maximum texture size: hide or crop some of them.")
        self._atlas_assets = assets
        self._atlas = splat_renderer.create_atlas_texture(assets)

    def _draw_assets(
        self, instances: Sequence[PackedInstance], view: RenderView, scene_depths: Sequence[np.ndarray]
    ) -> core.Coroutine[list[np.ndarray]]:
        """Return the premultiplied image [H, W, 4] of the Gaussians in front of each of `scene_depths` [H, W, 1]."""
        if not instances:
            return [np.zeros((view.height, view.width, 4), np.float32) for _ in scene_depths]
        self._update_atlas(instances)
        assets = [instance.asset for instance in instances]
        object_table = splat_renderer.create_object_table(instances, self._atlas_assets, view.world_to_view)
        depth_planes = splat_renderer.get_depth_planes(object_table)
        order_texels = yield from core.run_in_thread(lambda: sort_back_to_front(assets, depth_planes))
        sort_order = create_texture(order_texels)
        gaussian_count = sum(len(packed_asset.positions) for packed_asset in assets)
        projection = Matrix(view.projection.tolist())
        images = []
        for scene_depth in scene_depths:
            gpu.state.blend_set("ALPHA_PREMULT")
            texture = splat_renderer.draw_offscreen(
                self._atlas, object_table, sort_order, gaussian_count, projection, scene_depth
            )
            gpu.state.blend_set("NONE")
            images.append(splat_renderer.read_color_texture(texture))
            yield 0
        return images

    def render_frame(self, frame: int, camera_uid: int | None = None) -> core.Coroutine[np.ndarray]:
        """Go to `frame`, and return its sRGB pixels: [H, W, 3] over the background, or [H, W, 4] with straight alpha.

        The bottom row is first. The camera is the object with the session_uid `camera_uid`, or else the scene's.
        """
        instances = yield from self._list_instances(frame)
        context = bpy.context
        camera_object = asset.find_object_by_uid(camera_uid) or context.scene.camera
        view = render_scene.compute_render_view(context, camera_object)
        _check_gpu(view)
        scene_depths = [np.ones((view.height, view.width, 1), np.float32)]
        meshes = None
        if other_objects := render_scene.list_other_objects(context):
            meshes = yield from render_mesh_layer(other_objects, camera_object, view, blocking=self._blocking)
            scene_depths.append(meshes.depth)
        images = yield from self._draw_assets(instances, view, scene_depths)

        def composite() -> np.ndarray:
            self.has_drawn_asset |= bool(images[-1][..., 3].any())
            rgba = _composite_meshes(images[0], images[1], meshes) if meshes else images[0]
            return _apply_background(rgba, self._background)

        return (yield from core.run_in_thread(composite))
