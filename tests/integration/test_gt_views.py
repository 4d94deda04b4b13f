"""A GT image keeps the view that `render` gave it, wherever the image has been."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

import splatward
from splatward.engine.checkpoint import Checkpoint
from splatward.engine.progress import ProgressReporter
from splatward.jobs.common.context import JobContext
from splatward.jobs.common.edit_inputs import load_edit_scene
from splatward.jobs.common.gt_inputs import load_gt_images
from splatward_core import EditSettings, SplatwardError, embed_camera, read_cameras, write_cameras
from splatward_core.formats.cameras.view_files import find_views_files


@pytest.fixture
def project(vase_view, tmp_path):
    """Return a directory with scan.ply, two renders in views/, and other.json, which has neither of their cameras."""
    directory = tmp_path / "project"
    directory.mkdir()
    shutil.copy(vase_view[0], directory / "scan.ply")
    camera = read_cameras(vase_view[1])[0].with_resolution(128)
    write_cameras([camera, camera.with_orbit(np.zeros(3), 100, 35)], directory / "rendered.json")
    write_cameras([camera.with_orbit(np.zeros(3), 40, degrees) for degrees in (70, 80)], directory / "other.json")
    splatward.render(directory / "scan.ply", directory / "views", cameras=directory / "rendered.json")
    return directory


def save_painted_jpeg(project, view_index, path):
    image = Image.open(sorted((project / "views").glob("*.png"))[view_index])
    ImageDraw.Draw(image).ellipse((42, 70, 54, 82), "green")
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=90)
    return path


def load_images(project, inputs, **settings):
    progress = ProgressReporter(lambda status: None, lambda image: b"")
    inputs = {"scene": project / "scan.ply", "cameras": project / "other.json", **inputs}
    context = JobContext(inputs, project, progress, Checkpoint(None, progress.add_notice))
    return load_gt_images(load_edit_scene(EditSettings(**settings), context), EditSettings(**settings), context)


def test_embedded_camera_outlasts_the_rig(project):
    (gt,) = load_images(project, {"gt_image": max((project / "views").glob("*.png"))}, gt_view=1)
    assert gt.view_index is None
    assert np.array_equal(gt.camera.position, read_cameras(project / "rendered.json")[1].position)


def test_several_images_keep_their_order(project):
    paths = [save_painted_jpeg(project, index, project / f"{index}.jpg") for index in range(2)]
    inputs = {"cameras": project / "rendered.json", "gt_image": paths[1], "gt_image_2": paths[0]}
    assert [(gt.name, gt.view_index) for gt in load_images(project, inputs)] == [("1.jpg", 1), ("0.jpg", 0)]


def test_renamed_jpeg_in_another_directory_finds_its_view_after_another_render(project, tmp_path):
    image_path = save_painted_jpeg(project, 0, tmp_path / "downloads/new/result (1).jpg")
    splatward.render(project / "scan.ply", project / "views", cameras=project / "other.json")
    result = splatward.edit(
        project / "scan.ply",
        tmp_path / "painted.ply",
        gt_image=image_path,
        cameras=project / "other.json",
        alignment=tmp_path / "alignment.png",
    )
    assert "result (1).jpg is already aligned with the view that it was rendered from." in result.summary["report"]
    assert result.summary["gt_view"] is None
    assert Image.open(tmp_path / "alignment.png").size == (3 * 384, 512)


def test_image_of_an_unknown_view_names_the_cameras_file(project):
    with pytest.raises(SplatwardError, match=r"any known view.*views\.cameras\.json as --cameras"):
        load_images(project, {"gt_image": save_painted_jpeg(project, 0, project / "gt.jpg")})


def test_cameras_file_beside_the_image_comes_first(tmp_path):
    paths = [tmp_path / directory / "views.cameras.json" for directory in ("images", "assets/views")]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.touch()
    assert find_views_files([tmp_path / "images/gt.jpg"], tmp_path / "assets/scan.ply") == paths


def test_cameras_file_renders_into_its_own_directory(project):
    cameras_path = project / "views/views.cameras.json"
    result = splatward.render(project / "scan.ply", project / "views", cameras=cameras_path, resolution=16)
    assert [path.suffix for path in result.files] == [".png", ".png"]
    assert not (project / "views/kept").exists()


def test_image_with_its_camera_is_edited_without_planning(project, monkeypatch):
    monkeypatch.setattr("splatward.planning.cache.create_plan", lambda *_: pytest.fail("The cameras were planned."))
    monkeypatch.setenv("SPLATWARD_HOME", str(project / "home"))
    camera = read_cameras(project / "rendered.json")[0]
    content = io.BytesIO()
    Image.open(min((project / "views").glob("*.png"))).convert("L").save(content, "PNG")
    (project / "gt.png").write_bytes(embed_camera(content.getvalue(), camera))
    result = splatward.edit(project / "scan.ply", project / "gray.ply", gt_image=project / "gt.png", draft=True)
    assert result.summary["propagation"] == "all"


def test_report_omits_the_number_of_a_given_view(project):
    inputs = {"cameras": project / "rendered.json", "gt_image": save_painted_jpeg(project, 1, project / "gt.jpg")}
    assert load_images(project, inputs, gt_view=1)[0].alignment_report == "gt.jpg is already aligned with its view."
