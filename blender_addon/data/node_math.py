"""Arithmetic that builds nodes, so that a node tree is written as formulas."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bpy.types import Node, NodeSocket, NodeTree

_VECTOR_OPERATIONS_WITH_SCALAR_RESULT = ("DOT_PRODUCT", "LENGTH")


def add_node(tree: NodeTree, node_type: str, inputs: Mapping[Any, Any] | None = None, **properties: Any) -> Node:
    """Add a node with `properties`. Each of its `inputs` is a `Field` or a socket to link, or else a constant."""
    node = tree.nodes.new(node_type)
    for name, value in properties.items():
        setattr(node, name, value)
    for key, value in (inputs or {}).items():
        source = value.socket if isinstance(value, Field) else value
        socket = node.inputs[key]
        if isinstance(source, NodeSocket):
            tree.links.new(source, socket)
        elif socket.type == "VECTOR" and isinstance(source, int | float):
            socket.default_value = (source,) * 3
        else:
            socket.default_value = source
    return node


@dataclass(frozen=True, eq=False)
class Field:
    """A float or vector output. An operation with a vector is done for each component."""

    socket: NodeSocket

    def _add_operation(self, operation: str, *operands: "Field | float") -> "Field":
        is_vector = any(isinstance(operand, Field) and operand.socket.type == "VECTOR" for operand in operands)
        node_type = "ShaderNodeVectorMath" if is_vector else "ShaderNodeMath"
        node = add_node(self.socket.id_data, node_type, dict(enumerate(operands)), operation=operation)
        return Field(node.outputs["Value" if operation in _VECTOR_OPERATIONS_WITH_SCALAR_RESULT else 0])

    def apply(self, operation: str, *operands: "Field | float") -> "Field":
        """Return the result of a Math or Vector Math node whose first operand is this field."""
        return self._add_operation(operation, self, *operands)

    def split(self) -> list["Field"]:
        """Return the three components of a vector."""
        return [Field(socket) for socket in add_node(self.socket.id_data, "ShaderNodeSeparateXYZ", {0: self}).outputs]

    def __add__(self, other: "Field | float") -> "Field":
        return self.apply("ADD", other)

    def __sub__(self, other: "Field | float") -> "Field":
        return self.apply("SUBTRACT", other)

    def __rsub__(self, other: float) -> "Field":
        return self._add_operation("SUBTRACT", other, self)

    def __mul__(self, other: "Field | float") -> "Field":
        return self.apply("MULTIPLY", other)

    def __truediv__(self, other: "Field | float") -> "Field":
        return self.apply("DIVIDE", other)

    __radd__ = __add__
    __rmul__ = __mul__


def combine_fields(tree: NodeTree, *components: Field | float) -> Field:
    """Return the vector with three `components`."""
    return Field(add_node(tree, "ShaderNodeCombineXYZ", dict(enumerate(components))).outputs[0])


def read_attribute(tree: NodeTree, name: str, data_type: str = "FLOAT") -> Field:
    """Return the geometry's attribute `name`, which is zero where it is missing."""
    node = add_node(tree, "GeometryNodeInputNamedAttribute", {"Name": name}, data_type=data_type)
    return Field(node.outputs["Attribute"])
