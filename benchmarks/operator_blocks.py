"""The part of `responsiveness` that runs in bpy, with the add-on installed.

Each operator is called as its button calls it, and its background tasks are stepped as Blender's timer steps them. A
block is one such call or step, with the dependency graph's update and any undo step that follow it. The values that the
panels and the viewport then request are computed too, but nothing is drawn, so uploads to the GPU are not measured.

A delivery is a real job, which covers the transfers. Every other job gets outputs of the right size without a backend,
whose work is in another process.
"""

import cProfile
import importlib
import pstats
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import bpy
import numpy as np

from .tables import print_header, print_row

addon = importlib.import_module("bl_ext.user_default.splatward")
core = addon.core
runtime_state = addon.runtime.state.runtime_state
scheduler = addon.runtime.scheduler

LIMIT_SECONDS = 0.2
GT_IMAGE_SIZE = 4096  # the largest that the panel allows
CANDIDATE_SIZE = 512
NOISE_LEVEL_COUNT = 4
PROFILE_LINE_COUNT = 22
SELECTED_FRACTION = 0.1
# These install software, contact another machine, open another program or wait for the mouse. None reads an asset.
SKIPPED_OPERATORS = {
    *("install_backend", "remove_backend", "pair", "unpair", "click_part"),
    *("open_report", "open_evidence", "open_registry", "open_render"),
}
GPU_OPERATORS = {"render_image", "render_animation"}  # Their time is the graphics card's, and bpy has no GPU context.


class WindowedApp:
    """Stands in for `bpy.app`, so that the add-on takes the paths that it takes in a window."""

    background = False

    def __init__(self, app: Any) -> None:
        self._app = app

    def __getattr__(self, name: str) -> Any:
        return getattr(self._app, name)


@cache
def encode_noisy_image(width: int, height: int) -> bytes:
    """Return a PNG that takes as long to decode as a render does: a gradient, with some noise."""
    noise = np.random.default_rng(0).integers(NOISE_LEVEL_COUNT, size=(height, width, 4), dtype=np.uint8)
    gradient = np.linspace(0, 255 - NOISE_LEVEL_COUNT, width).astype(np.uint8)
    return core.images.encode_png(noise + gradient[:, None])


class CannedClient:
    """Stands in for the backend's client, and answers each job at once with outputs of the right size."""

    def __init__(self, directory: Path, point_count: int) -> None:
        self._directory = directory
        self._point_count = point_count
        self._summary: dict[str, Any] = {}

    def __enter__(self) -> "CannedClient":
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def _write_image(self, name: str, width: int, height: int) -> None:
        (self._directory / name).write_bytes(encode_noisy_image(width, height))

    def _write_outputs(self, kind: str, inputs: Mapping[str, Path]) -> None:
        self._directory.mkdir(exist_ok=True)
        fixed_camera = core.create_automatic_rig(core.read_splats(self._directory.parent / "small.ply")).training[0]
        cameras = core.read_cameras(inputs["cameras"]) if "cameras" in inputs else [fixed_camera]
        self._summary = {"label": kind, "report": ["Done."]}
        if kind == "render":
            for index, camera in enumerate(cameras):
                self._write_image(f"{index:04}.png", camera.width, camera.height)
        if kind == "candidates":
            self._write_image("0.png", CANDIDATE_SIZE, CANDIDATE_SIZE)
            self._summary["candidates"] = [{"file": "0.png", "camera": core.serialize_camera(cameras[0])}]
        for name in core.JOB_SPECS[kind].outputs:
            path = self._directory / name
            if name == core.ASSET_FILE_NAME:
                shutil.copyfile(inputs["scene"], path)
            elif name == core.registry.CAMERAS_FILE_NAME:
                core.write_cameras(cameras, path)
            elif path.suffix == ".npy":
                core.write_mask(np.arange(self._point_count) < SELECTED_FRACTION * self._point_count, path)
            else:
                self._write_image(name, CANDIDATE_SIZE, CANDIDATE_SIZE)

    def submit_job(self, kind: str, settings: Any, inputs: Mapping[str, Path], *_: object) -> Any:
        yield from core.run_in_thread(partial(self._write_outputs, kind, inputs))
        return kind

    def wait_for_job(self, job_id: str) -> Any:
        yield 0
        files = {path.name: path.stat().st_size for path in self._directory.iterdir()}
        return core.Status("done", summary=self._summary, files=files)

    def download_outputs(self, job_id: str, status: Any, output_directory: Path) -> Any:
        yield 0
        for name in status.files:
            (self._directory / name).rename(output_directory / name)

    def mark_collected(self, job_id: str) -> Any:
        yield 0


@dataclass
class Blocks:
    """The longest blocks of one operator."""

    is_profiled: bool = False
    cpu_seconds: float = 0  # of the main thread alone
    wall_seconds: float = 0  # which includes waiting for the disk, and for other threads to release the GIL
    profile: cProfile.Profile | None = None  # of the block with the most CPU time

    @contextmanager
    def measure_block(self) -> Iterator[None]:
        profile = cProfile.Profile(time.thread_time)
        start_wall_time = time.perf_counter()
        start_cpu_time = time.thread_time()
        if self.is_profiled:
            profile.enable()
        try:
            yield
            bpy.context.view_layer.update()
        finally:
            profile.disable()
            if time.thread_time() - start_cpu_time > self.cpu_seconds:
                self.cpu_seconds = time.thread_time() - start_cpu_time
                self.profile = profile
            self.wall_seconds = max(self.wall_seconds, time.perf_counter() - start_wall_time)


@dataclass
class Scenario:
    """One press of a button."""

    operator_name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    prepare: Callable[[], None] = lambda: None  # is not measured
    note: str = ""


def request_drawn_values() -> None:
    """Request what a redraw of the panels and the viewport requests."""
    asset_object = bpy.context.active_object
    if addon.data.mesh_storage.is_asset(asset_object):
        snapshot_cache = addon.data.snapshot_cache
        snapshot_cache.request_value(asset_object, addon.viewport.texture_packing.PackedAsset.from_snapshot)
        addon.ui.versions_panel.describe_protection(asset_object)
        snapshot_cache.request_selected_count(asset_object)
        addon.data.coverage.request_coverage(bpy.context, asset_object)
        addon.data.versions.list_drawn_instances(bpy.context, bpy.context.visible_objects)


def run_timers(blocks: Blocks) -> None:
    delay: float | None = 0
    while delay is not None:
        time.sleep(delay)
        with blocks.measure_block():
            delay = scheduler.run_pending()
        if delay is None:
            with blocks.measure_block():
                request_drawn_values()
                delay = scheduler.run_pending()


def press_button(scenario: Scenario, blocks: Blocks) -> str:
    """Run the operator and its background tasks to their end, and return its error, or an empty string."""
    runtime_state.clear_messages()
    try:
        with blocks.measure_block():
            getattr(bpy.ops.splatward, scenario.operator_name)("EXEC_DEFAULT", True, **scenario.arguments)
    except RuntimeError as error:
        return str(error).strip().splitlines()[-1]
    run_timers(blocks)
    return runtime_state.error_message


def imitate_window(directory: Path, python_path: str) -> None:
    """Make the add-on treat each call as a button's, and answer every job but a delivery without a backend."""
    bpy.app = WindowedApp(bpy.app)
    base = addon.operators.base
    base.Operator.is_blocking = False
    base.JobOperator.run = lambda operator, context: operator.start_job(context, blocking=False)
    addon.runtime.addon_info.get_preferences().backend = str(Path(python_path).parent)
    connect_to_backend = addon.client.job_runner.connect

    def connect() -> Any:
        if runtime_state.job_task and runtime_state.job_task.title.startswith("Deliver"):
            return (yield from connect_to_backend())
        return CannedClient(directory / "outputs", len(bpy.data.objects["scene"].data.vertices))

    addon.client.job_runner.connect = connect


def restore_original() -> None:
    """Delete every result, and make the imported asset active."""
    for obj in list(bpy.data.objects):
        if obj.splatward.made_from:
            addon.data.version_tree.delete_version(bpy.context, obj)
    addon.data.version_tree.switch_version(bpy.context, bpy.data.objects["scene"])


def select_points() -> None:
    restore_original()
    mesh = bpy.context.active_object.data
    addon.data.mesh_storage.write_selection(
        mesh, np.arange(len(mesh.vertices)) < SELECTED_FRACTION * len(mesh.vertices)
    )


def decode_gt_image() -> None:
    """Decode the GT image, as the panel's thumbnail makes Blender do in a window."""
    assert bpy.context.active_object.splatward.gt_image.size[0] == GT_IMAGE_SIZE


def paint_gt_image() -> None:
    image = bpy.context.active_object.splatward.gt_image
    pixels = np.empty(len(image.pixels), np.float32)
    image.pixels.foreach_get(pixels)
    pixels[:4] = 1
    image.pixels.foreach_set(pixels)


def set_rig(rig: str) -> None:
    bpy.context.scene.splatward.protect.rig = rig


def set_part_box() -> None:
    bpy.context.scene.splatward.edit.part_box = bpy.context.scene.splatward.tidy.box


def select_camera() -> None:
    restore_original()
    bpy.context.scene.camera.select_set(True)


def list_scenarios(scene_path: Path) -> list[Scenario]:
    """Return the presses that need arguments or an earlier one, in order."""

    def name_file(name: str) -> dict[str, Any]:
        return {"filepath": str(scene_path.with_name(name))}

    paint_note = f"{GT_IMAGE_SIZE} px, with unsaved paint"
    return [
        Scenario("import_splats", name_file(scene_path.name)),
        Scenario("export_splats", name_file("exported.ply")),
        Scenario("import_cameras", name_file("cameras.json")),
        Scenario("place_rig", prepare=partial(set_rig, "object"), note="Object"),
        Scenario("place_rig", prepare=partial(set_rig, "auto"), note="Auto"),
        Scenario("show_uncovered"),
        Scenario("set_gt_view", {"camera": "Camera", "resolution": GT_IMAGE_SIZE}, note=f"{GT_IMAGE_SIZE} px"),
        Scenario("render_gt_view"),
        Scenario("look_through_gt_view"),
        Scenario("paint_gt_image", prepare=decode_gt_image, note="after its thumbnail"),
        Scenario("save_gt_image", name_file("gt.png"), paint_gt_image, paint_note),
        Scenario("preview_edit", note=paint_note),
        Scenario("show_alignment"),
        Scenario("edit_asset", note=paint_note),
        Scenario("compare_version", {"version": "scene"}),
        Scenario("check_protection"),
        Scenario("save_shareable_report", name_file("report.html")),
        Scenario("switch_version", {"version": "scene"}),
        Scenario("delete_version", {"version": "scene edit"}),
        Scenario("load_gt_image", name_file("gt.png")),
        Scenario("make_candidates", {"prompt": "make it bronze"}),
        Scenario("use_candidate"),
        Scenario("select_part", {"words": "a helmet"}),
        Scenario("clear_gt_view"),
        Scenario("recolour_part", prepare=select_points),
        Scenario("delete_part", prepare=select_points),
        Scenario("protect_asset", prepare=restore_original),
        Scenario("export_delivery", name_file("delivery.ply") | {"anyway": True}),
        Scenario("trace_file", name_file("delivery.ply")),
        Scenario("use_selected_cameras", prepare=select_camera),
        Scenario("add_crop_box", prepare=restore_original),
        Scenario("select_box", prepare=lambda: (restore_original(), set_part_box())),
        Scenario("select_nothing"),
        Scenario("select_matching", {"opacity_below": 0.1}),
        Scenario("level", prepare=select_points),
        Scenario("make_native", prepare=restore_original),
        Scenario("remove_native"),
        Scenario("apply_colour", {"exposure": 0.5}),
    ]


def list_deleting_scenarios(point_count: int) -> list[Scenario]:
    """Return the presses that leave the asset with fewer Gaussians, and so come last."""
    return [
        Scenario("crop", prepare=restore_original),
        Scenario("delete_selected", prepare=select_points),
        Scenario("decimate", {"count": point_count // 2}),
    ]


def write_small_inputs(scene_path: Path) -> int:
    """Write a subsample of the scene, and cameras around it. Return the scene's number of Gaussians."""
    splats = core.read_splats(scene_path)
    subsample = splats.take(np.arange(0, len(splats), max(len(splats) // 1000, 1)))
    core.write_splats(subsample, scene_path.with_name("small.ply"))
    core.write_cameras(core.create_automatic_rig(subsample).training, scene_path.with_name("cameras.json"))
    return len(splats)


def measure_operators(scene_name: str, python_path: str, only_names: list[str], is_profiled: bool) -> None:
    """Print a row for each registered operator, or for those in `only_names`."""
    scene_path = Path(scene_name)
    point_count = write_small_inputs(scene_path)
    imitate_window(scene_path.parent, python_path)
    bpy.ops.ed.undo_push()  # Without a window, this is what turns undo on.
    render = bpy.context.scene.render
    render.resolution_y = render.resolution_x  # A GT image is then square, and so as large as it can be.
    scenarios = list_scenarios(scene_path)
    last_scenarios = list_deleting_scenarios(point_count)
    listed_names = {scenario.operator_name for scenario in scenarios + last_scenarios}
    other_names = sorted(set(dir(bpy.ops.splatward)) - SKIPPED_OPERATORS - GPU_OPERATORS - listed_names)
    scenarios += [Scenario(name, prepare=restore_original) for name in other_names] + last_scenarios

    print_header("Operator", "CPU seconds", "Wall seconds", "Note")
    for scenario in scenarios:
        if only_names and scenario.operator_name not in (*only_names, "import_splats"):
            continue
        scenario.prepare()
        request_drawn_values()
        run_timers(Blocks())
        blocks = Blocks(is_profiled)
        error = press_button(scenario, blocks)
        is_over_limit = blocks.cpu_seconds > LIMIT_SECONDS
        notes = filter(None, ["OVER THE LIMIT" if is_over_limit else "", scenario.note, error])
        print_row(scenario.operator_name, f"{blocks.cpu_seconds:.2f}", f"{blocks.wall_seconds:.2f}", "; ".join(notes))
        if is_profiled and blocks.cpu_seconds > LIMIT_SECONDS / 2:
            pstats.Stats(blocks.profile).strip_dirs().sort_stats("cumulative").print_stats(PROFILE_LINE_COUNT)
    core.run_blocking(core.local_server.stop_server())
