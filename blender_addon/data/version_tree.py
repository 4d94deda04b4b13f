"""An asset's versions as a tree, for the Versions panel: listing, switching, comparing and deleting them."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import bpy
from bpy.types import Context, Object

from .. import core
from . import asset, native_splats, versions
from .mesh_storage import is_asset

logger = logging.getLogger(__name__)


class VersionNode(NamedTuple):
    """One version in the tree."""

    asset_object: Object
    parent: Object | None  # the nearest ancestor that still exists
    depth: int


def _get_parent_identity(asset_object: Object) -> str:
    return asset_object.splatward.ancestor or asset_object.splatward.made_from


def _find_parents(assets: list[Object]) -> dict[Object, Object | None]:
    """Map each of `assets`, which are sorted by age, to its parent."""
    # A duplicate shares an identity, and the oldest holder keeps it.
    by_identity = {obj.splatward.identity: obj for obj in reversed(assets) if obj.splatward.identity}
    imports = {obj.splatward.source: obj for obj in reversed(assets) if not obj.splatward.made_from}
    imports.pop("", None)
    parents: dict[Object, Object | None] = dict.fromkeys(assets)
    for obj in assets:
        if not obj.splatward.made_from:
            continue
        # Blender's own Delete sets no `ancestor`, and then only the imported file links the versions.
        parent = by_identity.get(_get_parent_identity(obj)) or imports.get(obj.splatward.source)
        ancestor = parent
        while ancestor not in (None, obj):
            ancestor = parents[ancestor]
        if ancestor is None:  # Otherwise a script has written identities that form a cycle.
            parents[obj] = parent
    return parents


def _get_tree_key(root: Object) -> object:
    """Return a key that the roots of one tree share. A tree has several if its imported original was deleted."""
    if not root.splatward.made_from:
        return root
    return root.splatward.source or _get_parent_identity(root)


def list_trees(context: Context) -> list[list[VersionNode]]:
    """Return the versions of each asset in the scene, with each version before its results."""
    assets = sorted(filter(is_asset, context.scene.objects), key=lambda obj: obj.session_uid)
    children: dict[Object | None, list[Object]] = {}
    for obj, parent in _find_parents(assets).items():
        children.setdefault(parent, []).append(obj)

    def iterate_subtree(node: VersionNode) -> Iterator[VersionNode]:
        yield node
        for child in children.get(node.asset_object, ()):
            yield from iterate_subtree(VersionNode(child, node.asset_object, node.depth + 1))

    trees: dict[object, list[VersionNode]] = {}
    for root in children.get(None, ()):
        trees.setdefault(_get_tree_key(root), []).extend(iterate_subtree(VersionNode(root, None, 0)))
    return list(trees.values())


def find_tree(context: Context, asset_object: Object | None) -> dict[Object, VersionNode]:
    """Return the nodes of the tree that holds `asset_object`, in order. It is empty for any other object."""
    trees = ({node.asset_object: node for node in tree} for tree in list_trees(context))
    return next((tree for tree in trees if asset_object in tree), {})


def find_compared_version(context: Context, asset_object: Object) -> Object | None:
    """Return the version that the viewport compares `asset_object` with: the chosen one, or else its parent."""
    tree = find_tree(context, asset_object)
    if not tree:
        return None
    identity = context.scene.splatward.view.compared_identity
    chosen = (obj for obj in tree if identity and obj != asset_object and obj.splatward.identity == identity)
    return next(chosen, tree[asset_object].parent)


def find_unprotected_original(context: Context, asset_object: Object) -> Object | None:
    """Return the asset that a job made `asset_object` from, if it still exists and has no protection marker."""
    original = asset.find_original(context, asset_object)
    return original if original and not asset.has_protection_marker(original) else None


def _is_displayable(context: Context, asset_object: Object) -> bool:
    """Return whether a collection that is enabled in the viewport holds `asset_object`."""
    remaining = [context.view_layer.layer_collection]
    while remaining:
        layer_collection = remaining.pop()
        collection = layer_collection.collection
        if layer_collection.hide_viewport or collection.hide_viewport:
            continue
        if not layer_collection.exclude and collection in asset_object.users_collection:
            return True
        remaining += layer_collection.children
    return False


def switch_version(context: Context, asset_object: Object) -> None:
    """Show `asset_object` and make it active. Hide the versions at its position, so that it stays the drawn one."""
    if not _is_displayable(context, asset_object):
        raise core.SplatwardError(
            f"{asset_object.name} is in a hidden or excluded collection: enable that collection in the Outliner."
        )
    if context.mode != "OBJECT":
        bpy.ops.object.mode_set(mode="OBJECT")
    if asset_object.hide_viewport and asset_object.is_editable:
        asset_object.hide_viewport = False
    context.view_layer.update()
    versions.set_hidden(context, asset_object, is_hidden=False)
    asset.select_only(context, asset_object)
    versions.hide_superimposed_versions(context, asset_object, only_if_drawn=False)


def describe_deletion_loss(context: Context, asset_object: Object) -> str:
    """Return what no other version can replace if `asset_object` is deleted, or an empty string."""
    name = asset_object.name
    tree = find_tree(context, asset_object)
    if len(tree) == 1:
        return f"{name} is the only version of this asset."
    results = [obj for obj in asset.find_results(context, asset_object) if is_asset(obj)]
    if not asset.has_protection_marker(asset_object) and any(map(asset.has_protection_marker, results)):
        return f"{name} is the original of a protection, which can't be checked or repeated without it."
    if tree[asset_object].parent is None:
        return f"{name} is the original, and no other version can restore it."
    return ""


def _reparent_children(asset_object: Object, successor: Object | None) -> None:
    """Move the child objects to `successor` at their world transforms. Other versions may list them as cameras."""
    for child in asset_object.children:
        child_to_world = child.matrix_world.copy()
        child.parent = successor if successor not in (child, *child.children_recursive) else None
        child.matrix_world = child_to_world


def delete_version(context: Context, asset_object: Object) -> None:
    """Delete `asset_object` and its mesh. Its results move up the tree. If it was shown, another version is."""
    if not asset_object.is_editable:
        raise core.SplatwardError(f"{asset_object.name} is linked from another file: unlink it in the Outliner.")
    asset.exit_edit_mode(asset_object)
    context.view_layer.update()
    tree = find_tree(context, asset_object)
    parent = tree.pop(asset_object).parent
    results = [obj for obj, node in tree.items() if node.parent == asset_object]
    for result in results:
        if result.is_editable:  # `made_from` stays, so that no job mistakes the ancestor for the result's original.
            result.splatward.ancestor = _get_parent_identity(asset_object)
    successor = parent or next(iter(tree), None)
    active_object = context.view_layer.objects.active
    was_shown = asset_object == active_object or (
        asset_object.visible_get() and not any(obj.visible_get() for obj in tree)
    )

    native_splats.remove_copy(context, asset_object)
    _reparent_children(asset_object, successor)
    logger.info("Deleting the version %s.", asset_object.name)
    mesh = asset_object.data
    bpy.data.objects.remove(asset_object)
    if not mesh.users:
        bpy.data.meshes.remove(mesh)
    context.view_layer.update()
    if was_shown and successor and _is_displayable(context, successor):
        switch_version(context, successor)
