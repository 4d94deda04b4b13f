"""A Geometry Nodes modifier that shows an asset as colored points in the renders of EEVEE and Cycles."""

import bpy
from bpy.types import Material, Modifier, NodeSocket, NodeTree, Object

from .mesh_storage import COLOR_ATTRIBUTE

_NAME = "Splatward Points"  # of the modifier, its node group and its material
_MIN_OPACITY_LOGIT = -2.0


def _create_material() -> Material:
    material = bpy.data.materials.new(_NAME)
    if material.node_tree is None:
        material.use_nodes = True
    tree = material.node_tree
    tree.nodes.clear()
    color_node = tree.nodes.new("ShaderNodeAttribute")
    color_node.attribute_name = COLOR_ATTRIBUTE
    output_node = tree.nodes.new("ShaderNodeOutputMaterial")
    tree.links.new(color_node.outputs["Color"], output_node.inputs["Surface"])
    return material


def _add_attribute_node(tree: NodeTree, attribute_name: str) -> NodeSocket:
    node = tree.nodes.new("GeometryNodeInputNamedAttribute")
    node.inputs["Name"].default_value = attribute_name
    return node.outputs["Attribute"]


def _add_math_node(tree: NodeTree, operation: str, *operands: NodeSocket | float) -> NodeSocket:
    node = tree.nodes.new("ShaderNodeMath")
    node.operation = operation
    for socket, operand in zip(node.inputs, operands, strict=False):
        if isinstance(operand, float):
            socket.default_value = operand
        else:
            tree.links.new(operand, socket)
    return node.outputs[0]


def _create_node_group() -> NodeTree:
    tree = bpy.data.node_groups.new(_NAME, "GeometryNodeTree")
    for direction in ("INPUT", "OUTPUT"):
        tree.interface.new_socket("Geometry", in_out=direction, socket_type="NodeSocketGeometry")
    is_opaque = _add_math_node(tree, "GREATER_THAN", _add_attribute_node(tree, "opacity"), _MIN_OPACITY_LOGIT)
    log_scales = [_add_attribute_node(tree, name) for name in ("scale_0", "scale_1")]
    radius = _add_math_node(tree, "EXPONENT", _add_math_node(tree, "MINIMUM", *log_scales))

    points_node = tree.nodes.new("GeometryNodeMeshToPoints")
    tree.links.new(tree.nodes.new("NodeGroupInput").outputs[0], points_node.inputs["Mesh"])
    tree.links.new(is_opaque, points_node.inputs["Selection"])
    tree.links.new(radius, points_node.inputs["Radius"])

    material_node = tree.nodes.new("GeometryNodeSetMaterial")
    material_node.inputs["Material"].default_value = _create_material()
    tree.links.new(points_node.outputs[0], material_node.inputs["Geometry"])
    tree.links.new(material_node.outputs[0], tree.nodes.new("NodeGroupOutput").inputs[0])
    return tree


def is_render_modifier(modifier: Modifier) -> bool:
    """Return whether `add_modifier` created `modifier`."""
    return modifier.type == "NODES" and modifier.name.startswith(_NAME)


def add_modifier(asset_object: Object) -> None:
    """Add the modifier for renders only, since the draw handler draws the viewport in every shading mode."""
    modifier = asset_object.modifiers.new(_NAME, "NODES")
    modifier.show_viewport = False
    modifier.show_in_editmode = False
    modifier.node_group = bpy.data.node_groups.get(_NAME) or _create_node_group()
