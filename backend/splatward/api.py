"""The Python API. docs/settings.md lists each job's settings, which are further keyword arguments."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from splatward_core import (
    LOST_PROTECTION_NOTICE,
    ProgressCallback,
    Registry,
    SettingsError,
    SplatwardError,
    check_output_is_not_input,
    get_marker,
    get_output_format,
    list_dropped_attributes,
    read_splats,
    trace_file,
    write_splats,
)
from splatward_core.files import PathLike, check_path, explain_path_errors
from splatward_core.formats import convert_file
from splatward_core.formats.cameras.view_files import VIEWS_FILE_NAME, find_views_files
from splatward_core.formats.comfyui_workflow import resolve_workflow_path
from splatward_core.settings.registry import (
    ALIGNMENT_FILE_NAME,
    ASSET_FILE_NAME,
    CAMERAS_FILE_NAME,
    COMPARISON_FILE_NAME,
    DELIVERY_FILE_PREFIX,
    GT_IMAGE_ROLES,
    MASK_FILE_NAME,
    PREVIEW_FILE_NAME,
    UNCOVERED_FILE_NAME,
    VIDEO_FILE_NAME,
    VIEWS_FILE_ROLES,
)

from .execution.cleaning import CleanPlan, clean_splats
from .execution.dispatch import Result, dispatch_job, parse_inputs
from .execution.fingerprinting import create_fingerprint_postprocessor

_UNSUPPORTED_VIDEO_EXTENSIONS = (".avi", ".gif", ".m4v", ".mkv", ".mov", ".webm")


def _create_asset_outputs(asset_path: PathLike, comparison_path: PathLike | None) -> dict[str, PathLike | None]:
    get_output_format(asset_path)  # An unwritable format must fail before the job runs.
    return {ASSET_FILE_NAME: asset_path, COMPARISON_FILE_NAME: comparison_path}


def _check_mask_name(path: PathLike) -> None:
    if Path(path).suffix.lower() != ".npy":
        raise SplatwardError(f"{Path(path).name} can't hold a mask: use a .npy name.")


def _create_gt_image_inputs(
    gt_image: PathLike | Sequence[PathLike] | None, scene: PathLike
) -> dict[str, PathLike | None]:
    """Return the input roles of the GT images, and of the cameras files that `render` wrote near them."""
    paths = gt_image if isinstance(gt_image, Sequence) and not isinstance(gt_image, str | bytes) else [gt_image]
    if len(paths) > len(GT_IMAGE_ROLES):
        raise SplatwardError(f"`gt_image` has {len(paths)} images, and the limit is {len(GT_IMAGE_ROLES)}.")
    inputs: dict[str, PathLike | None] = dict(zip(GT_IMAGE_ROLES, paths, strict=False))
    *image_paths, scene_path = parse_inputs({**inputs, "scene": scene}).values()
    views_paths = find_views_files(image_paths, scene_path) if image_paths else []
    return inputs | dict(zip(VIEWS_FILE_ROLES, views_paths, strict=False))


def info(scene: PathLike) -> dict[str, Any]:
    """Describe a splat file.

    Args:
        scene: A splat file in any readable format.

    Returns:
        A JSON-serializable dict with the keys `count`, `sh_degree`, `protection`, `grade`, `bounds` (the minimum and
        maximum positions, or None), `up`, `antialiased`, `columns`, `comments` and `notices`.

    Raises:
        SplatwardError: The file is missing, damaged or not a splat file.
    """
    splats = read_splats(scene)
    positions = splats.file_positions[splats.valid_mask]
    return {
        "count": len(splats),
        "sh_degree": splats.sh_degree,
        **get_marker(splats).to_dict(),
        "bounds": [np.min(positions, 0).tolist(), np.max(positions, 0).tolist()] if len(positions) else None,
        "up": splats.up.tolist(),
        "antialiased": splats.antialiased,
        "columns": list(splats.column_names),
        "comments": splats.comments,
        "notices": splats.list_notices(),
    }


def convert(scene: PathLike, out: PathLike, *, up: str | None = None) -> Result:
    """Write a splat file in another format.

    Args:
        scene: A splat file in any readable format.
        out: The file to write. Its extension sets the format.
        up: The up axis, such as "+z". It overrides the file's own.

    Returns:
        A result whose `notices` say what the format does not keep.

    Raises:
        SplatwardError: `scene` can't be read, or `out` is the input or can't be written.
    """
    return Result([Path(out)], {}, convert_file(scene, out, up))


def clean(scene: PathLike, out: PathLike, **settings: Any) -> Result:
    """Crop a scan, delete its floaters and the Gaussians that meet some criteria, then level, grade and decimate it.

    Args:
        scene: A splat file in any readable format.
        out: The file to write. Its extension sets the format.
        **settings: The steps to run, such as `floaters=True`, `opacity_below=0.05`, `exposure=1` or `count=100_000`.

    Returns:
        A result whose `summary` has the `count` of Gaussians that remain, and a `report` of each step.

    Raises:
        SplatwardError: `scene` can't be read, `out` is the input or can't be written, a setting is invalid, nothing
            would be left, or `level` finds no ground.
    """
    plan = CleanPlan.from_dict(settings)
    output_format = get_output_format(out)
    check_output_is_not_input(out, [scene])
    original = read_splats(scene)
    splats, report = clean_splats(original, plan)
    write_splats(splats, out)
    notices = original.list_notices() + list_dropped_attributes(splats, output_format)
    if get_marker(splats) != get_marker(original):
        notices.append(LOST_PROTECTION_NOTICE)
    return Result([Path(out)], {"count": len(splats), "report": report}, notices)


def cameras(
    scene: PathLike,
    out: PathLike,
    *,
    cameras: PathLike | None = None,
    uncovered: PathLike | None = None,
    server: str | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Result:
    """Write the numbered cameras that jobs use for an asset, and measure their coverage.

    Args:
        scene: A splat file in any readable format.
        out: The .json file to write, in the format of a cameras.json.
        cameras: A cameras.json, a transforms.json or a COLMAP directory. By default cameras are placed automatically.
        uncovered: A .npy mask to write, which is true for each row of `scene` that the cameras miss.
        server: The backend to run on: "local" or a paired one's name. By default the job runs in this process.
        progress: Receives each `Status`, and may raise `Cancelled` to cancel the job.
        **settings: The fields of `SceneSettings`: `rig`.

    Returns:
        A result whose `summary` has `coverage`, `camera_count`, the `step_count` of a default protection, and `report`.

    Raises:
        SplatwardError: A setting or a file is invalid, or no camera sees the asset.
    """
    if Path(out).suffix.lower() != ".json":
        raise SplatwardError(f"{Path(out).name} can't hold cameras: use a .json name.")
    if uncovered is not None:
        _check_mask_name(uncovered)
    outputs = {CAMERAS_FILE_NAME: out, UNCOVERED_FILE_NAME: uncovered}
    return dispatch_job("cameras", settings, {"scene": scene, "cameras": cameras}, outputs, server, progress)


def render(
    scene: PathLike,
    folder: PathLike,
    *,
    cameras: PathLike | None = None,
    server: str | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Result:
    """Write one PNG for each camera. The cameras are stored in the images, and in a views.cameras.json beside them.

    Args:
        scene: A splat file in any readable format.
        folder: The directory to write in. A file in it that the user has changed is moved to `kept/` first. If the
            name ends in .mp4, one video is written to that file instead.
        cameras: A cameras.json, a transforms.json or a COLMAP directory. By default cameras are placed automatically.
        server: The backend to run on: "local" or a paired one's name. By default the job runs in this process.
        progress: Receives each `Status`, and may raise `Cancelled` to cancel the job.
        **settings: The fields of `RenderSettings`, such as `resolution`, `turntable` and `transparent`.

    Returns:
        A result whose `files` are the images in camera order, or the video.

    Raises:
        SplatwardError: A setting or a file is invalid, or no camera sees the asset.
    """
    inputs = {"scene": scene, "cameras": cameras}
    output_path = Path(folder)
    check_path(output_path)
    extension = "" if output_path.is_dir() else output_path.suffix.lower()
    if extension in _UNSUPPORTED_VIDEO_EXTENSIONS:
        raise SplatwardError(f"A video can't be written as {extension}: give {output_path.name} the extension .mp4.")
    if extension == ".mp4":
        return dispatch_job("render", settings | {"video": True}, inputs, {VIDEO_FILE_NAME: folder}, server, progress)
    result = dispatch_job("render", settings, inputs, output_path, server, progress)
    return replace(result, files=[path for path in result.files if path.name != VIEWS_FILE_NAME])


def protect(
    scene: PathLike,
    out: PathLike,
    *,
    cameras: PathLike | None = None,
    target: PathLike | None = None,
    picture: PathLike | None = None,
    server: str | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Result:
    """Write a copy of an asset with an adversarial perturbation that degrades AI editors.

    Args:
        scene: A splat file in any readable format.
        out: The file to write. Its extension sets the format.
        cameras: A cameras.json, a transforms.json or a COLMAP directory. By default cameras are placed automatically.
        target: The target image of the targeted objective. The default is a pattern of white blocks on black.
        picture: A PNG to write, which shows the asset before and after, and the difference.
        server: The backend to run on: "local" or a paired one's name. By default the job runs in this process.
        progress: Receives each `Status`, and may raise `Cancelled` to cancel the job.
        **settings: The fields of `ProtectSettings`, such as `strength` and `draft`.

    Returns:
        A result whose `summary` has `protection`, `grade`, `report`, and the measurements under `held_out`. A
        protection that failed is written too, with `protection` equal to "failed".

    Raises:
        SplatwardError: A setting or a file is invalid, the asset is already protected, or `out` is an unprotected scan.
    """
    inputs = {"scene": scene, "cameras": cameras, "target": target}
    return dispatch_job("protect", settings, inputs, _create_asset_outputs(out, picture), server, progress)


def preview(
    scene: PathLike,
    out: PathLike,
    *,
    cameras: PathLike | None = None,
    server: str | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Result:
    """Write an image of how each `strength` of `protect` looks, on a small window of the asset.

    Args:
        scene: A splat file in any readable format.
        out: The .png file to write. It shows the original too.
        cameras: A cameras.json, a transforms.json or a COLMAP directory. By default cameras are placed automatically.
        server: The backend to run on: "local" or a paired one's name. By default the job runs in this process.
        progress: Receives each `Status`, and may raise `Cancelled` to cancel the job.
        **settings: The fields of `PreviewSettings`, such as `encoder`.

    Returns:
        A result whose `summary` has `report`, and the window's PSNR at each strength under `asset_psnr`.

    Raises:
        SplatwardError: A setting or a file is invalid, or no camera sees the asset.
    """
    if Path(out).suffix.lower() != ".png":
        raise SplatwardError(f"{Path(out).name} can't hold an image: use a .png name.")
    inputs = {"scene": scene, "cameras": cameras}
    return dispatch_job("preview", settings, inputs, {PREVIEW_FILE_NAME: out}, server, progress)


def evaluate(
    original: PathLike,
    changed: PathLike,
    folder: PathLike,
    *,
    cameras: PathLike | None = None,
    prompts: PathLike | None = None,
    second_copy: PathLike | None = None,
    workflow: PathLike | None = None,
    server: str | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Result:
    """Write a report on a protection or an edit: a private page, a page to share, and JSON.

    Args:
        original: The asset before the change.
        changed: Its protected or edited copy.
        folder: The directory to write in. A file in it that the user has changed is moved to `kept/` first.
        cameras: A cameras.json, a transforms.json or a COLMAP directory. By default cameras are placed automatically.
        prompts: A text file of editing instructions to run on both assets, one on each line.
        second_copy: Another protected copy, to measure whether averaging the two removes the protection.
        workflow: For `editor="comfyui"`: a workflow file in API format, or the name of an example.
        server: The backend to run on: "local" or a paired one's name. By default the job runs in this process.
        progress: Receives each `Status`, and may raise `Cancelled` to cancel the job.
        **settings: The fields of `EvaluateSettings`, such as `full` and `resolution`.

    Returns:
        A result whose `summary` has `verdict`, `grade` and `report`.

    Raises:
        SplatwardError: A setting or a file is invalid, or the two assets are unrelated or in the wrong order.
    """
    inputs = {"scene": original, "changed": changed, "cameras": cameras, "prompts": prompts, "second_copy": second_copy}
    inputs["workflow"] = resolve_workflow_path(workflow)
    return dispatch_job("evaluate", settings, inputs, Path(folder), server, progress)


def deliver(
    scene: PathLike,
    out: PathLike,
    *,
    recipient: str | None = None,
    original: PathLike | None = None,
    cameras: PathLike | None = None,
    server: str | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Result:
    """Write a protected asset for a recipient, without the extra columns and comments that could reveal the original.

    Args:
        scene: The protected asset.
        out: The file to write. Its extension sets the format.
        recipient: The name of who gets the file, which then carries their fingerprint. The name and its key stay in
            this machine's registry, even with a `server`.
        original: The unprotected asset, to measure how much protection the format keeps. None of it is written.
        cameras: A cameras.json, a transforms.json or a COLMAP directory. By default cameras are placed automatically.
        server: The backend to run on: "local" or a paired one's name. By default the job runs in this process.
        progress: Receives each `Status`, and may raise `Cancelled` to cancel the job.
        **settings: The fields of `DeliverSettings`, such as `credit` and `anyway`.

    Returns:
        A result whose `summary` has `report`, and `kept`: the fraction of the protection that the format keeps, or None
        if it was not measured.

    Raises:
        SplatwardError: A setting or a file is invalid, `out` is an unprotected scan, or the asset is not safely
            protected and `anyway` is not set. With a `recipient`, also if the asset already carries a fingerprint, or
            the format would erase the new one.
    """
    output_format = get_output_format(out)
    settings.setdefault("format", output_format)
    if settings["format"] != output_format:
        raise SettingsError(
            f"{Path(out).name} is not a .{settings['format']}: omit `format`, since the output's extension sets it."
        )
    inputs = {"scene": scene, "original": original, "cameras": cameras}
    outputs = {f"{DELIVERY_FILE_PREFIX}{output_format}": out}
    postprocess = None if recipient is None else create_fingerprint_postprocessor(scene, out, recipient, settings)
    return dispatch_job("deliver", settings, inputs, outputs, server, progress, postprocess)


@explain_path_errors()
def trace(suspect: PathLike, out: PathLike | None = None, *, progress: ProgressCallback | None = None) -> Result:
    """Find which recipient's copy a file derives from. This runs in this process, and needs no backend.

    Args:
        suspect: A splat file in any readable format.
        out: An .html file to write, with the evidence.
        progress: Receives each `Status`, and may raise `Cancelled` to cancel the trace.

    Returns:
        A result whose `summary` has `report`, the delivered `assets` that were found in the file, and `matches`, best
        first, each with its `recipient`, `z_score` and `false_match_probability`. No match does not clear the file.

    Raises:
        SplatwardError: A file or the registry can't be read, or `out` can't be written.
    """
    page_path = None if out is None else Path(out)
    summary = trace_file(Path(suspect), page_path, progress or (lambda status: None))
    return Result([page_path] if page_path else [], summary, summary["notices"])


@explain_path_errors()
def recipients() -> Result:
    """List who has received a fingerprinted file.

    Returns:
        A result whose `summary` has `report`, the directory of the `registry`, and `deliveries`, oldest first, each
        with its `recipient`, `asset`, `file`, `sha256` and `time`.

    Raises:
        SplatwardError: The registry can't be read.
    """
    registry = Registry()
    deliveries = registry.list_deliveries()
    summary = {
        "registry": str(registry.directory),
        "deliveries": [delivery.to_dict() for delivery in deliveries],
        "report": [delivery.describe() for delivery in deliveries],
    }
    return Result([], summary, registry.notices)


def candidates(
    scene: PathLike,
    folder: PathLike,
    *,
    cameras: PathLike | None = None,
    workflow: PathLike | None = None,
    server: str | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Result:
    """Edit single views with a prompt, so that one of them can be chosen as the `gt_image` of `edit`.

    Args:
        scene: A splat file in any readable format.
        folder: The directory to write in. A file in it that the user has changed is moved to `kept/` first.
        cameras: A cameras.json, a transforms.json or a COLMAP directory. By default cameras are placed automatically.
        workflow: For `editor="comfyui"`: a workflow file in API format, or the name of an example.
        server: The backend to run on: "local" or a paired one's name. By default the job runs in this process.
        progress: Receives each `Status`, and may raise `Cancelled` to cancel the job.
        **settings: The fields of `CandidatesSettings`. `prompt` is required.

    Returns:
        A result whose `summary` lists each image's `file`, `view` and `seed` under `candidates`.

    Raises:
        SplatwardError: A setting or a file is invalid, or the editor can't be loaded.
    """
    inputs = {"scene": scene, "cameras": cameras, "workflow": resolve_workflow_path(workflow)}
    return dispatch_job("candidates", settings, inputs, Path(folder), server, progress)


def edit(
    scene: PathLike,
    out: PathLike,
    *,
    gt_image: PathLike | Sequence[PathLike] | None = None,
    mask: PathLike | None = None,
    cameras: PathLike | None = None,
    picture: PathLike | None = None,
    alignment: PathLike | None = None,
    workflow: PathLike | None = None,
    server: str | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Result:
    """Write a copy of an asset that follows a `prompt`, a `gt_image`, or both.

    Args:
        scene: A splat file in any readable format.
        out: The file to write. Its extension sets the format.
        gt_image: One view as it should look, or a sequence of up to 16, for which `gt_view` may be a sequence too.
            Without a prompt, the asset takes its look and its paint, as `propagate` sets.
        mask: The part, as a .npy file from `select`, or as a white-on-black image of the GT view.
        cameras: A cameras.json, a transforms.json or a COLMAP directory. By default cameras are placed automatically.
        picture: A PNG to write, which shows the asset before and after, and the difference.
        alignment: A PNG to write, which shows how each GT image was aligned with its view.
        workflow: For `editor="comfyui"`: a workflow file in API format, or the name of an example.
        server: The backend to run on: "local" or a paired one's name. By default the job runs in this process.
        progress: Receives each `Status`, and may raise `Cancelled` to cancel the job.
        **settings: The fields of `EditSettings`, such as `prompt` and `gt_view`.

    Returns:
        A result whose `summary` has `gt_view`, `report`, and `propagation`: "all" if the edit reached the far side,
        and otherwise "visible".

    Raises:
        SplatwardError: A setting or a file is invalid, there is neither a prompt nor a `gt_image`, or the edit changes
            nothing.
    """
    inputs = {"scene": scene, "cameras": cameras, **_create_gt_image_inputs(gt_image, scene), "mask": mask}
    inputs["workflow"] = resolve_workflow_path(workflow)
    if alignment is not None and inputs.get("gt_image") is None:
        raise SettingsError("`alignment` shows how a GT image was aligned: give a `gt_image`, or omit it.")
    outputs = _create_asset_outputs(out, picture) | {ALIGNMENT_FILE_NAME: alignment}
    return dispatch_job("edit", settings, inputs, outputs, server, progress)


def select(
    scene: PathLike,
    out: PathLike,
    *,
    mask: PathLike | None = None,
    cameras: PathLike | None = None,
    picture: PathLike | None = None,
    server: str | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Result:
    """Write the mask of a part, to use as another job's `mask`. Several selections are intersected.

    Args:
        scene: A splat file in any readable format.
        out: The .npy file to write, with one boolean for each row of `scene`.
        mask: The part, as a .npy file from `select`, or as a white-on-black image of the GT view.
        cameras: A cameras.json, a transforms.json or a COLMAP directory. By default cameras are placed automatically.
        picture: A PNG to write, which highlights the part.
        server: The backend to run on: "local" or a paired one's name. By default the job runs in this process.
        progress: Receives each `Status`, and may raise `Cancelled` to cancel the job.
        **settings: The fields of `SelectionSettings`, such as `click`, `rectangle`, `words` or `box`.

    Returns:
        A result whose `summary` has `report`, and the number of Gaussians under `selected`.

    Raises:
        SplatwardError: A setting or a file is invalid, or the selection is missing or empty.
    """
    _check_mask_name(out)
    inputs = {"scene": scene, "cameras": cameras, "mask": mask}
    outputs = {MASK_FILE_NAME: out, COMPARISON_FILE_NAME: picture}
    return dispatch_job("select", settings, inputs, outputs, server, progress)


def recolour(
    scene: PathLike,
    out: PathLike,
    *,
    mask: PathLike | None = None,
    cameras: PathLike | None = None,
    picture: PathLike | None = None,
    server: str | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Result:
    """Write a copy of an asset in which the selected part has a new color.

    Args:
        scene: A splat file in any readable format.
        out: The file to write. Its extension sets the format.
        mask: The part, as a .npy file from `select`, or as a white-on-black image of the GT view.
        cameras: A cameras.json, a transforms.json or a COLMAP directory. By default cameras are placed automatically.
        picture: A PNG to write, which shows the asset before and after, and the difference.
        server: The backend to run on: "local" or a paired one's name. By default the job runs in this process.
        progress: Receives each `Status`, and may raise `Cancelled` to cancel the job.
        **settings: The fields of `RecolorSettings`: `colour`, which is required, and `click`, `rectangle`, `words` or
            `box`.

    Returns:
        A result whose `summary` has `report`.

    Raises:
        SplatwardError: A setting or a file is invalid, or the selection is missing or empty.
    """
    inputs = {"scene": scene, "cameras": cameras, "mask": mask}
    return dispatch_job("recolour", settings, inputs, _create_asset_outputs(out, picture), server, progress)


def delete(
    scene: PathLike,
    out: PathLike,
    *,
    mask: PathLike | None = None,
    cameras: PathLike | None = None,
    picture: PathLike | None = None,
    server: str | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Result:
    """Write a copy of an asset without the selected part.

    Args:
        scene: A splat file in any readable format.
        out: The file to write. Its extension sets the format.
        mask: The part, as a .npy file from `select`, or as a white-on-black image of the GT view.
        cameras: A cameras.json, a transforms.json or a COLMAP directory. By default cameras are placed automatically.
        picture: A PNG to write, which shows the asset before and after, and the difference.
        server: The backend to run on: "local" or a paired one's name. By default the job runs in this process.
        progress: Receives each `Status`, and may raise `Cancelled` to cancel the job.
        **settings: The fields of `DeleteSettings`: `click`, `rectangle`, `words` or `box`, and `fill`.

    Returns:
        A result whose `summary` has `report`.

    Raises:
        SplatwardError: A setting or a file is invalid, or the selection is missing, empty or the whole asset.
    """
    inputs = {"scene": scene, "cameras": cameras, "mask": mask}
    return dispatch_job("delete", settings, inputs, _create_asset_outputs(out, picture), server, progress)
