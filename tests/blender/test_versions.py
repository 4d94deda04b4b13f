"""The list of an asset's versions, and the next step that the panels offer for each."""

import shutil
from types import SimpleNamespace
from unittest.mock import MagicMock

import bpy
import numpy as np
import pytest
from bpy_helpers import QUICK_SETTINGS, activate, import_asset, list_drawn_assets, save_and_reopen, set_transform

from helpers.scenes import ROOT

FILTER_FLAG = 1 << 30


@pytest.fixture
def list_rows(addon):
    """Return a function that gives the name and the depth of each row, in the order that Blender would draw them."""

    def list_names_and_depths():
        scene = bpy.context.scene
        ui_list = SimpleNamespace(bitflag_filter_item=FILTER_FLAG)
        flags, order = bpy.types.SPLATWARD_UL_versions.filter_items(ui_list, bpy.context, scene, "objects")
        assert sorted(order) == list(range(len(scene.objects)))
        nodes = addon.ui.versions_panel.list_nodes(bpy.context)
        entries = sorted(zip(order, flags, scene.objects, strict=True))
        return [(obj.name, nodes[obj].depth) for _, flag, obj in entries if flag == FILTER_FLAG]

    return list_names_and_depths


@pytest.fixture
def add_version(receive_result):
    def add(original, name):
        result = receive_result(original)
        result.name = name
        return result

    return add


@pytest.fixture
def add_protection(addon, core, scene, tmp_path):
    """Return a function that adds a result of `original` with the protection marker `state`."""

    def add(original, state):
        grade = "unprotected" if state == "failed" else "weak"
        markers = addon.splatward_core.scene.protection_marker
        splats = markers.with_marker(core.read_splats(scene), core.Marker(state, grade))
        core.write_splats(splats, tmp_path / core.ASSET_FILE_NAME)
        status = core.Status("done", summary={"label": state, "report": []})
        return core.run_blocking(addon.client.job_io.create_asset_handler(original.name, original)(tmp_path, status))

    return add


@pytest.fixture
def tree(ball, add_version):
    """Add the versions ball > gold > worn and ball > blue, of which "worn" is the newest and the active one."""
    gold = add_version(ball, "gold")
    add_version(ball, "blue")
    add_version(gold, "worn")
    return bpy.data.objects


def list_button_texts(layout):
    return [keywords.get("text", arguments[0]) for name, arguments, keywords in layout.mock_calls if "operator" in name]


def test_each_version_is_listed_below_its_original(tree, list_rows):
    assert list_rows() == [("ball", 0), ("gold", 1), ("worn", 2), ("blue", 1)]


def test_list_omits_another_import_of_the_file_until_no_asset_is_active(tree, scene, list_rows):
    import_asset(scene)
    assert list_rows() == [("ball.001", 0)]
    activate(None)
    assert len(list_rows()) == 5


def test_file_of_the_release_lists_its_versions(addon, list_rows, tmp_path):
    bpy.ops.wm.open_mainfile(filepath=shutil.copy(ROOT / "tests/data/blender/assets.blend", str(tmp_path)))
    activate(bpy.data.objects["scene protected"])
    assert list_rows() == [("scene", 0), ("scene protected", 1)]


def test_identities_that_form_a_cycle_are_still_listed(tree, list_rows):
    tree["ball"].splatward.made_from = tree["worn"].splatward.identity
    assert sorted(name for name, _ in list_rows()) == ["ball", "blue", "gold", "worn"]


def test_clicked_version_stays_drawn_when_another_object_is_active(tree, addon):
    scene = bpy.context.scene
    for name in ("ball", "gold"):
        scene.splatward.view.version_index = scene.objects.find(name)
        assert bpy.context.selected_objects == [tree[name]]
        assert scene.splatward.view.version_index == scene.objects.find(name)
        activate(None)
        assert list_drawn_assets(addon) == [tree[name]]


def test_switch_leaves_a_version_that_was_moved_aside_visible(tree, addon):
    tree["blue"].location.x = 5
    bpy.ops.splatward.switch_version(version="ball")
    assert list_drawn_assets(addon) == [tree["ball"], tree["blue"]]


def test_switch_to_a_version_in_an_excluded_collection_is_refused(tree):
    collection = bpy.data.collections.new("archive")
    bpy.context.scene.collection.children.link(collection)
    tree["blue"].users_collection[0].objects.unlink(tree["blue"])
    collection.objects.link(tree["blue"])
    bpy.context.view_layer.layer_collection.children["archive"].exclude = True
    with pytest.raises(RuntimeError, match="excluded collection"):
        bpy.ops.splatward.switch_version(version="blue")
    assert tree["worn"].visible_get()


def test_compare_chooses_any_version_and_a_second_press_ends_it(tree, addon):
    view = bpy.context.scene.splatward.view
    find_compared_version = addon.data.version_tree.find_compared_version
    bpy.ops.splatward.compare_version(version="blue")
    assert (view.compare, find_compared_version(bpy.context, tree["worn"])) == ("SPLIT", tree["blue"])
    bpy.ops.splatward.compare_version(version="blue")
    assert (view.compare, find_compared_version(bpy.context, tree["worn"])) == ("OFF", tree["gold"])


def test_results_of_a_deleted_version_move_up_but_get_no_other_original(tree, addon, add_version, list_rows, tmp_path):
    add_version(tree["worn"], "dusty")
    bpy.ops.splatward.delete_version(version="worn")
    save_and_reopen(tmp_path / "a.blend")
    assert set(list_rows()) == {("ball", 0), ("gold", 1), ("dusty", 2), ("blue", 1)}
    assert addon.data.asset.find_original(bpy.context, bpy.data.objects["dusty"]) is None


def test_deleting_the_shown_version_frees_its_mesh_and_shows_its_original(tree, addon):
    bpy.ops.splatward.switch_version(version="worn")
    bpy.ops.splatward.delete_version()
    assert len(bpy.data.meshes) == 3
    assert list_drawn_assets(addon) == [tree["gold"]] == [bpy.context.active_object]


@pytest.mark.parametrize("name", ["ball", "gold"])
def test_original_is_deleted_only_with_force(name, tree, add_protection, list_rows):
    add_protection(tree["gold"], "protected")
    with pytest.raises(RuntimeError, match=f"{name} is the original"):
        bpy.ops.splatward.delete_version(version=name)
    assert len(list_rows()) == 5
    bpy.ops.splatward.delete_version(version=name, force=True)
    assert len(list_rows()) == 4


@pytest.mark.parametrize(("name", "expects_dialog"), [("ball", True), ("blue", False)])
def test_delete_button_asks_only_about_an_original(name, expects_dialog, tree):
    operator = MagicMock(get_version=lambda context: tree[name])
    context = SimpleNamespace(scene=bpy.context.scene, window_manager=MagicMock())
    bpy.types.SPLATWARD_OT_delete_version.invoke(operator, context, None)
    assert context.window_manager.invoke_confirm.called == expects_dialog
    assert operator.execute.called != expects_dialog


def test_cameras_of_a_deleted_original_keep_their_transforms(ball, add_version):
    set_transform(ball)
    bpy.ops.splatward.add_view()
    result = add_version(ball, "gold")
    camera = result.splatward.cameras[0].camera
    expected_matrix = np.array(camera.matrix_world)
    bpy.ops.splatward.delete_version(version="ball", force=True)
    bpy.context.view_layer.update()
    assert camera.parent == result
    assert np.array(camera.matrix_world) == pytest.approx(expected_matrix, abs=1e-5)


@pytest.mark.parametrize(
    ("state", "expected_button"),
    [("draft", "Protect in Full"), ("failed", "Protect the Original Again"), ("protected", "Switch to the Original")],
)
def test_protect_panel_offers_one_next_step(state, expected_button, ball, add_protection, draw_ui):
    add_protection(ball, state)
    assert list_button_texts(draw_ui(bpy.types.SPLATWARD_PT_protect)) == [expected_button]


@pytest.mark.network
def test_protect_in_full_starts_from_the_hidden_original(ball, add_protection, list_rows):
    bpy.ops.splatward.switch_version(version=add_protection(ball, "draft").name)
    bpy.ops.splatward.protect_asset(from_original=True, rig="object", **QUICK_SETTINGS)
    assert list_rows() == [("ball", 0), ("ball draft", 1), ("ball failed", 1)]


def test_protect_in_full_does_not_skip_a_deleted_edit(tree, add_protection):
    add_protection(tree["gold"], "draft")
    bpy.ops.splatward.delete_version(version="gold", force=True)
    with pytest.raises(RuntimeError, match="no unprotected original"):
        bpy.ops.splatward.protect_asset(from_original=True)


def test_panels_are_in_the_order_of_the_workflow(addon):
    expected_names = ["main", "versions", "tidy", "edit", "protect", "check", "render", "deliver", "trace"]
    panels = sorted(addon.ui.CLASSES, key=lambda ui_class: getattr(ui_class, "bl_order", 0))
    names = [panel.__name__.removeprefix("SPLATWARD_PT_") for panel in panels]
    assert [name for name in names if name in expected_names] == expected_names
