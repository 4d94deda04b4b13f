"""Converts between Blender's cameras and the core's, which use OpenCV's conventions in the axes of a file."""

import bpy
import numpy as np
from bpy.types import Area, Context, Object, Region, SpaceView3D
from mathutils import Matrix

from .. import core
from . import mesh_storage

# Width, height and pixel aspect ratio, on a camera that keeps its own whatever the scene renders.
_IMAGE_FORMAT_KEY = "splatward_picture"
# Blender's cameras look along -z with y up, and OpenCV's along +z with y down.
_FLIP_YZ = np.diag([1.0, -1.0, -1.0])
_VIEWPORT_SENSOR_WIDTH_MM = 72.0  # the viewport's focal length is stated for this width
_ORTHOGRAPHIC_DISTANCE_FACTOR = 10
_DISPLAY_SIZES_PER_VIEW_DISTANCE = 20
_MIN_CLIP_END = 1000
_MIN_AXIS_LENGTH = 1e-30
_CROP_MARGIN = 0.05  # of the bounds' longer side, since Gaussians extend beyond their centers
# The size of a camera's image in the viewport, relative to the largest one that fits.
_MIN_IMAGE_FRACTION = 0.4
_MAX_IMAGE_FRACTION = 1.01


def _create_camera(
    name: str, width: int, height: int, projection: Matrix, camera_to_file: np.ndarray, near: float
) -> core.Camera:
    """Create a camera from an OpenGL `projection` matrix, and a pose in Blender's camera axes."""
    matrix = np.array(projection)
    is_orthographic = bool(matrix[3, 3])
    principal_point_ndc = matrix[:2, 3] if is_orthographic else -matrix[:2, 2]
    # Blender ignores a camera's scale. A reflection is dropped too, since the same surfaces are visible.
    axes = camera_to_file[:3, :3]
    u, _, vh = np.linalg.svd(axes / np.linalg.norm(axes, axis=0).clip(_MIN_AXIS_LENGTH))
    rotation = u @ vh
    rotation[:, 0] *= np.linalg.det(rotation)
    return core.Camera(
        name=name,
        width=width,
        height=height,
        fx=float(matrix[0, 0] * width / 2),
        fy=float(matrix[1, 1] * height / 2),
        cx=float((1 + principal_point_ndc[0]) * width / 2),
        cy=float((1 - principal_point_ndc[1]) * height / 2),
        rotation=rotation @ _FLIP_YZ,
        position=camera_to_file[:3, 3],
        orthographic=is_orthographic,
        near=near,
    )


def check_camera_type(camera_object: Object) -> None:
    """Raise unless `camera_object` has a projection matrix."""
    if camera_object.data.type not in ("PERSP", "ORTHO"):
        raise core.SplatwardError(
            f"{camera_object.name} is a panoramic or custom camera: make it perspective or orthographic."
        )


def use_scene_image_format(camera_object: Object) -> None:
    """Make a camera from `to_camera_object` follow the scene's output size, as any other camera does."""
    del camera_object.data[_IMAGE_FORMAT_KEY]


def from_camera_object(context: Context, camera_object: Object, file_to_world: np.ndarray) -> core.Camera:
    """Return the camera that gives the image that Blender would render through `camera_object`."""
    check_camera_type(camera_object)
    data = camera_object.data
    if _IMAGE_FORMAT_KEY in data:
        stored_width, stored_height, pixel_aspect = data[_IMAGE_FORMAT_KEY]
        width = round(stored_width)
        height = round(stored_height)
        pixel_aspect_x = max(pixel_aspect, 1)
        pixel_aspect_y = max(1 / pixel_aspect, 1)
    else:
        render = context.scene.render
        width = render.resolution_x
        height = render.resolution_y
        pixel_aspect_x = render.pixel_aspect_x
        pixel_aspect_y = render.pixel_aspect_y
    projection = camera_object.calc_matrix_camera(
        context.evaluated_depsgraph_get(), x=width, y=height, scale_x=pixel_aspect_x, scale_y=pixel_aspect_y
    )
    camera_to_file = np.linalg.inv(file_to_world) @ np.array(camera_object.matrix_world)
    return _create_camera(camera_object.name, width, height, projection, camera_to_file, data.clip_start)


def subtract_origin(file_camera: core.Camera, asset_object: Object) -> core.Camera:
    """Convert a camera from a file's coordinates to those of the asset's centers, which are relative to an origin."""
    return file_camera.with_translation(-np.array(mesh_storage.read_origin(asset_object.data)))


def _compute_orthographic_distance(space: SpaceView3D) -> float:
    """Return how far to move a camera back, since an orthographic viewport also shows what is behind its eye."""
    return min(_ORTHOGRAPHIC_DISTANCE_FACTOR * space.region_3d.view_distance, space.clip_end / 2)


def get_main_region(area: Area) -> Region:
    """Return the region in which `area` shows its content. In a quad view, it is the one that can be orbited."""
    return next(region for region in reversed(area.regions) if region.type == "WINDOW")


def from_region(area: Area, region: Region, file_to_world: np.ndarray) -> core.Camera:
    """Return the camera that gives the image of a 3D viewport's `region`, pixel for pixel."""
    view = region.data
    space = area.spaces.active
    camera_to_world = np.array(view.view_matrix.inverted())
    if not view.is_perspective and view.view_perspective != "CAMERA":
        camera_to_world[:3, 3] += camera_to_world[:3, 2] * _compute_orthographic_distance(space)
    camera_to_file = np.linalg.inv(file_to_world) @ camera_to_world
    return _create_camera("viewport", region.width, region.height, view.window_matrix, camera_to_file, space.clip_start)


def crop_to_points(camera: core.Camera, points: np.ndarray) -> core.Camera:
    """Crop the image to the bounds of `points` [N, 3], unless one is behind the camera or all are out of view."""
    pixels, depths = camera.project(points)
    margin = _CROP_MARGIN * np.ptp(pixels, axis=0).max()
    left, top = np.maximum(np.floor(pixels.min(axis=0) - margin), 0)
    right, bottom = np.minimum(np.ceil(pixels.max(axis=0) + margin), (camera.width, camera.height))
    if depths.min() <= camera.near or right <= left or bottom <= top:
        return camera
    return camera.with_crop(float(left), float(top), int(right - left), int(bottom - top))


def to_camera_object(camera: core.Camera, file_to_world: np.ndarray, name: str, display_size: float) -> Object:
    """Create an unlinked object for `camera`."""
    data = bpy.data.cameras.new(name)
    data.sensor_fit = "VERTICAL"
    data.lens = camera.fy * data.sensor_height / camera.height
    data.clip_start = camera.near
    data.clip_end = _MIN_CLIP_END * max(1, display_size)
    data.display_size = display_size
    data.shift_x = (camera.width / 2 - camera.cx) / camera.height * camera.fy / camera.fx
    data.shift_y = (camera.cy - camera.height / 2) / camera.height
    if camera.orthographic:
        data.type = "ORTHO"
        data.ortho_scale = camera.height / camera.fy
    data[_IMAGE_FORMAT_KEY] = (float(camera.width), float(camera.height), camera.fy / camera.fx)

    camera_to_file = np.eye(4)
    camera_to_file[:3, :3] = camera.rotation @ _FLIP_YZ
    camera_to_file[:3, 3] = camera.position
    camera_object = bpy.data.objects.new(name, data)
    camera_object.matrix_world = Matrix((file_to_world @ camera_to_file).tolist())
    return camera_object


def move_viewport(area: Area, camera: core.Camera, file_to_world: np.ndarray, positions: np.ndarray) -> None:
    """Give a 3D viewport the pose of `camera`, and a zoom at which its image fits. It orbits `positions` [N, 3]."""
    space = area.spaces.active
    view = space.region_3d
    region = get_main_region(area)
    # A viewport has no lens shift, so the image's farthest edge from the principal point must fit.
    half_width = max(camera.cx, camera.width - camera.cx) / camera.fx
    half_height = max(camera.cy, camera.height - camera.cy) / camera.fy
    focal_length = min(region.width / half_width, region.height / half_height) / 2  # in pixels
    lens = _VIEWPORT_SENSOR_WIDTH_MM * focal_length / max(region.width, region.height)
    depths = camera.project(positions)[1][camera.compute_frustum_mask(positions)]
    pivot_depth = float(np.median(depths)) if len(depths) else view.view_distance
    pivot = camera.position + pivot_depth * camera.rotation[:, 2]

    view.view_perspective = "ORTHO" if camera.orthographic else "PERSP"
    view.view_rotation = Matrix((file_to_world[:3, :3] @ camera.rotation @ _FLIP_YZ).tolist()).to_quaternion()
    view.view_location = file_to_world[:3, :3] @ pivot
    if camera.orthographic:
        view.view_distance = space.lens / lens
    else:
        view.view_distance = pivot_depth
        if not _MIN_IMAGE_FRACTION <= space.lens / lens <= _MAX_IMAGE_FRACTION:  # The user's lens stays if it can.
            space.lens = lens


def create_viewport_camera_object(space: SpaceView3D, name: str) -> Object:
    """Create an unlinked camera object with the view of a 3D viewport."""
    view = space.region_3d
    distance = view.view_distance
    data = bpy.data.cameras.new(name)
    data.sensor_width = _VIEWPORT_SENSOR_WIDTH_MM
    data.lens = space.lens
    data.clip_start = space.clip_start
    data.clip_end = space.clip_end
    data.display_size = distance / _DISPLAY_SIZES_PER_VIEW_DISTANCE
    if view.view_perspective == "ORTHO":
        data.type = "ORTHO"
        data.ortho_scale = distance * _VIEWPORT_SENSOR_WIDTH_MM / space.lens
        distance = _compute_orthographic_distance(space)

    camera_object = bpy.data.objects.new(name, data)
    pivot_to_world = Matrix.Translation(view.view_location) @ view.view_rotation.to_matrix().to_4x4()
    camera_object.matrix_world = pivot_to_world @ Matrix.Translation((0, 0, distance))
    return camera_object
