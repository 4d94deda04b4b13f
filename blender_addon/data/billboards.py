"""A stand-in for native splats before Blender 5.3: each Gaussian is a quad with its footprint in the camera's image.

Geometry Nodes build the quads at each frame. They are parallel to the image plane, at the depths of their centers, so
a camera ray meets them in the order in which a splat renderer sorts them.
"""

import math

import bpy
import numpy as np
from bpy.types import Material, Mesh, NodeSocket, NodeTree, Object

from .. import core
from . import mesh_storage
from .linear_colors import linearize_colors
from .node_math import Field, add_node, combine_fields, read_attribute

_NAME = "Splatward Billboards"  # of the modifier, its node groups and its material
_AXIS_ATTRIBUTES = ("axis_0", "axis_1", "axis_2")  # the columns of R S
_BASE_COLOR_ATTRIBUTE = "base_color"  # linear, as the SH coefficients are
_OPACITY_ATTRIBUTE = "opacity"
_SH_ATTRIBUTE_FORMAT = "sh_{}"
# The node group stores these for the material.
_COLOR_ATTRIBUTE = "billboard_color"
_PEAK_ALPHA_ATTRIBUTE = "billboard_alpha"
_CORNER_ATTRIBUTE = "billboard_corner"
_EXTENT_ATTRIBUTE = "billboard_extent"  # half of a quad's side, in standard deviations

# These are the values of the viewport's shader.
_MIN_ALPHA = 1 / 255
_COV2D_DILATION = 0.3  # square pixels
_NDC_LIMIT = 1.3

# Each driver variable's path from the scene that is rendered. Simple expressions need no permission to run Python.
_DRIVER_VARIABLES = {
    "kind": "camera.data.type",
    "fit": "camera.data.sensor_fit",
    "lens": "camera.data.lens",
    "sensor_width": "camera.data.sensor_width",
    "sensor_height": "camera.data.sensor_height",
    "ortho_scale": "camera.data.ortho_scale",
    "width": "render.resolution_x",
    "height": "render.resolution_y",
    "percentage": "render.resolution_percentage",
}
_IS_PERSPECTIVE_EXPRESSION = "kind != 1"
# The side of a pixel at a depth of 1. `fit` is 0 for Auto, 1 for Horizontal and 2 for Vertical.
_PIXEL_SIZE_EXPRESSION = (
    "(ortho_scale if kind == 1 else (sensor_height if fit == 2 else sensor_width) / max(lens, 1))"
    " / (height if fit == 2 else width if fit == 1 else max(width, height)) * 100 / percentage"
)


def _create_material() -> Material:
    material = bpy.data.materials.new(_NAME)
    if material.node_tree is None:
        material.use_nodes = True
    material.surface_render_method = "DITHERED"  # Blending would need sorted faces.
    if hasattr(material, "cycles"):
        material.cycles.emission_sampling = "NONE"  # Otherwise each quad is a light to sample.
    tree = material.node_tree
    tree.nodes.clear()

    def read_output(attribute_name: str, output_index: int) -> Field:
        return Field(add_node(tree, "ShaderNodeAttribute", attribute_name=attribute_name).outputs[output_index])

    color_index, vector_index, factor_index = range(3)
    offset_sigmas = read_output(_CORNER_ATTRIBUTE, vector_index) * read_output(_EXTENT_ATTRIBUTE, factor_index)
    falloff = (-0.5 * offset_sigmas.apply("DOT_PRODUCT", offset_sigmas)).apply("EXPONENT")
    alpha = read_output(_PEAK_ALPHA_ATTRIBUTE, factor_index) * falloff
    alpha = alpha * alpha.apply("GREATER_THAN", _MIN_ALPHA)
    transparent = add_node(tree, "ShaderNodeBsdfTransparent").outputs[0]
    emission = add_node(tree, "ShaderNodeEmission", {"Color": read_output(_COLOR_ATTRIBUTE, color_index)}).outputs[0]
    # Cycles' Russian roulette makes a stack of translucent layers noisy even where their colors agree. A random
    # alpha test has the same mean, and is noisy only where they differ. EEVEE's dithering is such a test already.
    seeds = {"Vector": add_node(tree, "ShaderNodeNewGeometry").outputs["Position"], "W": falloff}
    threshold = add_node(tree, "ShaderNodeTexWhiteNoise", seeds, noise_dimensions="4D").outputs["Value"]
    for target, factor in (("EEVEE", alpha), ("CYCLES", alpha.apply("GREATER_THAN", Field(threshold)))):
        surface = add_node(tree, "ShaderNodeMixShader", {0: factor, 1: transparent, 2: emission}).outputs[0]
        add_node(tree, "ShaderNodeOutputMaterial", {"Surface": surface}, target=target)
    return material


def _add_driven_value(tree: NodeTree, expression: str) -> Field:
    """Return the value of `expression`, whose variables are those of _DRIVER_VARIABLES."""
    socket = add_node(tree, "ShaderNodeValue").outputs[0]
    driver = socket.driver_add("default_value").driver
    for name, data_path in _DRIVER_VARIABLES.items():
        if name in expression:
            variable = driver.variables.new()
            variable.name = name
            variable.type = "CONTEXT_PROP"
            target = variable.targets[0]
            target.context_property = "ACTIVE_SCENE"
            target.data_path = data_path
            target.use_fallback_value = True  # Without a camera, the driver would be disabled for good.
    driver.expression = expression
    return Field(socket)


def _add_object_to_view(tree: NodeTree) -> NodeSocket:
    """Return the matrix from the object's space to that of the scene's camera, whose scale Blender ignores."""
    camera, own = (
        add_node(tree, "GeometryNodeObjectInfo", {"Object": add_node(tree, node_type).outputs[0]}).outputs
        for node_type in ("GeometryNodeInputActiveCamera", "GeometryNodeSelfObject")
    )
    pose = {"Translation": camera["Location"], "Rotation": camera["Rotation"]}
    view_to_world = add_node(tree, "FunctionNodeCombineTransform", pose).outputs[0]
    world_to_view = add_node(tree, "FunctionNodeInvertMatrix", {0: view_to_world}).outputs[0]
    return add_node(tree, "FunctionNodeMatrixMultiply", {0: world_to_view, 1: own["Transform"]}).outputs[0]


def _transform_direction(direction: Field, matrix: NodeSocket) -> Field:
    return Field(add_node(matrix.id_data, "FunctionNodeTransformDirection", {0: direction, 1: matrix}).outputs[0])


def _evaluate_color(tree: NodeTree, direction: Field, sh_basis_count: int) -> Field:
    """Return the linear color of each Gaussian, seen along the unit `direction` in object space."""
    color = read_attribute(tree, _BASE_COLOR_ATTRIBUTE, "FLOAT_VECTOR")
    x, y, z = direction.split()
    for index, basis in enumerate(core.evaluate_sh_rest_basis(x, y, z, sh_basis_count)):
        color += basis * read_attribute(tree, _SH_ATTRIBUTE_FORMAT.format(index), "FLOAT_VECTOR")
    return color.apply("MAXIMUM", 0.0)


def _project_covariance(tree: NodeTree, object_to_view: NodeSocket, ray_tangents: Field) -> tuple[Field, Field, Field]:
    """Return the xx, xy and yy of each Gaussian's covariance, projected along its ray onto a plane of constant z."""
    projected_axes = []
    for name in _AXIS_ATTRIBUTES:
        axis = _transform_direction(read_attribute(tree, name, "FLOAT_VECTOR"), object_to_view)
        projected_axes.append((axis + ray_tangents * axis.split()[2]).split())
    axes_x, axes_y = (combine_fields(tree, *(axis[index] for axis in projected_axes)) for index in range(2))
    return axes_x.apply("DOT_PRODUCT", axes_x), axes_x.apply("DOT_PRODUCT", axes_y), axes_y.apply("DOT_PRODUCT", axes_y)


def _store_attribute(geometry: NodeSocket, name: str, value: Field) -> NodeSocket:
    data_type = "FLOAT_VECTOR" if value.socket.type == "VECTOR" else "FLOAT"
    inputs = {"Geometry": geometry, "Name": name, "Value": value}
    return add_node(geometry.id_data, "GeometryNodeStoreNamedAttribute", inputs, data_type=data_type).outputs[0]


def _create_node_group(name: str, sh_basis_count: int, *, antialiased: bool) -> NodeTree:
    tree = bpy.data.node_groups.new(name, "GeometryNodeTree")
    for direction in ("INPUT", "OUTPUT"):
        tree.interface.new_socket("Geometry", in_out=direction, socket_type="NodeSocketGeometry")
    object_to_view = _add_object_to_view(tree)
    view_to_object = add_node(tree, "FunctionNodeInvertMatrix", {0: object_to_view}).outputs[0]
    is_perspective = _add_driven_value(tree, _IS_PERSPECTIVE_EXPRESSION)
    unit_pixel_size = _add_driven_value(tree, _PIXEL_SIZE_EXPRESSION)
    image_size = combine_fields(
        tree, *(_add_driven_value(tree, f"{side} * percentage / 100") for side in ("width", "height")), 0.0
    )

    position = Field(add_node(tree, "GeometryNodeInputPosition").outputs[0])
    mean = Field(add_node(tree, "FunctionNodeTransformPoint", {0: position, 1: object_to_view}).outputs[0])
    depth = mean.split()[2].apply("ABSOLUTE")
    max_ray_tangents = _NDC_LIMIT / 2 * unit_pixel_size * image_size
    ray_tangents = (
        (is_perspective * mean / depth).apply("MINIMUM", max_ray_tangents).apply("MAXIMUM", -1 * max_ray_tangents)
    )
    cov_xx, cov_xy, cov_yy = _project_covariance(tree, object_to_view, ray_tangents)

    # The quad follows the eigenvectors, and ends where alpha falls to _MIN_ALPHA.
    pixel_size = unit_pixel_size * (is_perspective * depth + (1 - is_perspective))
    dilation = _COV2D_DILATION * pixel_size * pixel_size
    half_anisotropy = (cov_xx - cov_yy) / 2
    half_difference = combine_fields(tree, half_anisotropy, cov_xy, 0.0).apply("LENGTH")
    half_trace = (cov_xx + cov_yy) / 2
    eigenvalues = [half_trace + half_difference, (half_trace - half_difference).apply("MAXIMUM", 0.0)]
    opacity = read_attribute(tree, _OPACITY_ATTRIBUTE)
    if antialiased:
        for eigenvalue in eigenvalues:
            opacity *= (eigenvalue / (eigenvalue + dilation)).apply("SQRT")
    extent = (2 * (opacity / _MIN_ALPHA).apply("LOGARITHM", math.e)).apply("SQRT")
    half_sides = [extent * (eigenvalue + dilation).apply("SQRT") for eigenvalue in eigenvalues]
    angle = cov_xy.apply("ARCTAN2", half_anisotropy) / 2

    ray = is_perspective * mean + combine_fields(tree, 0.0, 0.0, is_perspective - 1)
    color = _evaluate_color(tree, _transform_direction(ray, view_to_object).apply("NORMALIZE"), sh_basis_count)

    # Only these attributes are copied to the four corners. The fields are evaluated on the input, by index.
    gaussians = add_node(tree, "NodeGroupInput").outputs[0]
    index = add_node(tree, "GeometryNodeInputIndex").outputs[0]

    def sample(value: Field) -> Field:
        data_type = "FLOAT_VECTOR" if value.socket.type == "VECTOR" else "FLOAT"
        inputs = {"Geometry": gaussians, "Value": value, "Index": index}
        return Field(add_node(tree, "GeometryNodeSampleIndex", inputs, data_type=data_type).outputs[0])

    count = add_node(tree, "GeometryNodeAttributeDomainSize", {0: gaussians}).outputs["Point Count"]
    points = add_node(tree, "GeometryNodePoints", {"Count": count, "Position": sample(mean)}).outputs[0]
    points = _store_attribute(points, _COLOR_ATTRIBUTE, sample(color))
    points = _store_attribute(points, _PEAK_ALPHA_ATTRIBUTE, sample(opacity))
    points = _store_attribute(points, _EXTENT_ATTRIBUTE, sample(extent))

    quad = add_node(tree, "GeometryNodeMeshGrid", {"Size X": 2, "Size Y": 2, "Vertices X": 2, "Vertices Y": 2})
    instancing = {
        "Points": points,
        "Instance": _store_attribute(quad.outputs["Mesh"], _CORNER_ATTRIBUTE, position),
        "Rotation": sample(combine_fields(tree, 0.0, 0.0, angle)),
        "Scale": sample(combine_fields(tree, *half_sides, 1.0)),
    }
    instances = add_node(tree, "GeometryNodeInstanceOnPoints", instancing).outputs[0]
    quads = add_node(tree, "GeometryNodeRealizeInstances", {0: instances}).outputs[0]
    object_position = add_node(tree, "FunctionNodeTransformPoint", {0: position, 1: view_to_object}).outputs[0]
    quads = add_node(tree, "GeometryNodeSetPosition", {0: quads, "Position": object_position}).outputs[0]
    material = bpy.data.materials.get(_NAME) or _create_material()
    quads = add_node(tree, "GeometryNodeSetMaterial", {0: quads, "Material": material}).outputs[0]
    add_node(tree, "NodeGroupOutput", {0: quads})
    return tree


def _compute_attributes(splats: core.ActivatedSplats) -> dict[str, np.ndarray]:
    base_colors, sh_factors = linearize_colors(splats)
    axes = core.quats_to_matrices(splats.quats) * np.exp(splats.log_scales)[:, None]  # [N, 3, 3]
    attributes = {
        "position": splats.positions,
        _OPACITY_ATTRIBUTE: splats.opacities,
        _BASE_COLOR_ATTRIBUTE: base_colors,
    }
    attributes |= {name: axes[:, :, index] for index, name in enumerate(_AXIS_ATTRIBUTES)}
    for index in range(splats.sh_rest.shape[1]):
        attributes[_SH_ATTRIBUTE_FORMAT.format(index)] = sh_factors * splats.sh_rest[:, index]
    return {name: np.ascontiguousarray(values, np.float32) for name, values in attributes.items()}


def create_mesh(splats: core.ActivatedSplats, name: str) -> core.Coroutine[Mesh]:
    """Create the mesh of loose vertices that the node group reads, one attribute at each step."""
    attributes = yield from core.run_in_thread(lambda: _compute_attributes(splats))
    mesh = bpy.data.meshes.new(name)
    mesh_uid = mesh.session_uid
    mesh.vertices.add(len(splats))
    for attribute_name, values in attributes.items():
        data_type, property_name = ("FLOAT", "value") if values.ndim == 1 else ("FLOAT_VECTOR", "vector")
        attribute = mesh.attributes.get(attribute_name) or mesh.attributes.new(attribute_name, data_type, "POINT")
        attribute.data.foreach_set(property_name, values.ravel())
        attribute_count = len(mesh.attributes)
        yield 0
        mesh = mesh_storage.find_mesh_by_uid(mesh_uid)
        if mesh is None or len(mesh.attributes) != attribute_count:
            raise core.SplatwardError(f"Undo interrupted the creation of {name}: press Render as Splats again.")
    mesh.update()
    return mesh


def create_object(mesh: Mesh, splats: core.ActivatedSplats) -> Object:
    """Create an unlinked object for the `mesh` of `splats`. It is disabled in viewports, which have other views."""
    billboard_object = bpy.data.objects.new(mesh.name, mesh)
    billboard_object.hide_viewport = True
    group_name = f"{_NAME} SH {splats.sh_degree}{' Anti-aliased' if splats.antialiased else ''}"
    node_group = bpy.data.node_groups.get(group_name)
    if node_group is None:
        node_group = _create_node_group(group_name, splats.sh_rest.shape[1], antialiased=splats.antialiased)
    billboard_object.modifiers.new(_NAME, "NODES").node_group = node_group
    return billboard_object
