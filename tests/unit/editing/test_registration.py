"""Alignment of a returned image with its view, and the separation of paint from background. SciPy makes the warps."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from helpers.returned_images import BACKGROUNDS, Framing, create_logo_mask, edit_view
from splatward.editing.gt_image import analyze_gt_image
from splatward.editing.view_matching import View, ViewMatcher
from splatward.jobs.common.image_input import read_image
from splatward.rendering import Gaussians, render
from splatward_core import SplatwardError, read_cameras, read_splats

SIZE = 192  # pixels


class Scene:
    """One view of the vase, with the steps from an edited image to a `GtImage`."""

    def __init__(self, gaussians, camera, directory):
        self.gaussians = gaussians
        self.view = View(camera, 0)
        self.matcher = ViewMatcher(gaussians, [self.view], lambda: None)
        self.rgba = torch.cat(render(gaussians, camera), dim=2).clamp(0, 1).numpy()
        self.directory = directory

    def edit(self, edit="logo", background="black", seed=0):
        return edit_view(self.rgba, edit, background, np.random.default_rng(seed))

    def match(self, image, name="gt.jpg"):
        image.save(self.directory / name, quality=90)
        input_image = read_image(self.directory / name)
        return input_image, self.matcher.find_match(input_image, [self.view])

    def analyze(self, image, name="gt.jpg"):
        input_image, match = self.match(image, name)
        return analyze_gt_image(input_image, self.gaussians, self.view.camera, match.registration)

    def measure_error(self, match, framing):
        """Return the median distance in pixels between the found and the true positions of the vase."""
        points = (np.argwhere(self.rgba[..., 3] > 0.9)[:, ::-1] + 0.5) / SIZE
        actual = framing.to_view_points(match.registration.warp.transform_points(points))
        return SIZE * np.median(np.linalg.norm(actual - points, axis=1))

    def to_view_mask(self, mask):
        return np.asarray(Image.fromarray(mask.numpy()).resize((SIZE, SIZE), Image.Resampling.NEAREST))


@pytest.fixture(scope="module")
def scene(vase_view, tmp_path_factory):
    camera = read_cameras(vase_view[1])[0].with_crop(-32, 0, 256, 256).with_resolution(SIZE)
    return Scene(Gaussians.from_splats(read_splats(vase_view[0])), camera, tmp_path_factory.mktemp("registration"))


@pytest.mark.parametrize(("seed", "edit"), [(2, "inversion"), (3, "gilding"), (4, "patina")])
def test_random_framing_is_recovered_after_any_edit(seed, edit, scene):
    generator = np.random.default_rng(seed)
    framing = Framing(
        zoom=generator.uniform(0.85, 1.15),
        shift=tuple(generator.uniform(-0.06, 0.06, 2)),
        canvas=tuple(generator.uniform(0.8, 1.5, 2)),
        resize=tuple(1.3 * generator.uniform(0.98, 1.02, 2)),
        degrees=generator.uniform(-1, 1),
    )
    _, match = scene.match(framing.apply(scene.edit(edit, BACKGROUNDS[seed % len(BACKGROUNDS)], seed)))
    assert scene.measure_error(match, framing) < 0.3


@pytest.mark.parametrize("framing", [Framing(drift=1 / SIZE), Framing(resize=(2, 1.3))], ids=["drift", "stretch"])
def test_distortion_is_recovered(framing, scene):
    _, match = scene.match(framing.apply(scene.edit("gradient map")))
    assert scene.measure_error(match, framing) < 0.25


def test_paint_on_the_pixel_grid_is_not_resampled(scene):
    image = Framing().apply(scene.edit())
    gt = scene.analyze(ImageOps.expand(image, (30, 7, 11, 0)), "gt.png")
    logo_mask = create_logo_mask(scene.rgba[..., 3:])[..., 0] > 0.5
    assert np.array_equal((255 * gt.image.numpy()).round()[logo_mask], np.asarray(image)[logo_mask])


def test_enlarged_image_keeps_its_resolution(scene):
    gt = scene.analyze(Framing(resize=(3, 3)).apply(scene.edit()), "gt.png")
    assert gt.image.shape == (3 * SIZE, 3 * SIZE, 3)
    assert gt.camera.fx == pytest.approx(3 * scene.view.camera.fx)


@pytest.mark.parametrize("background", ["shadow", "scene"])
def test_only_the_logo_is_paint_on_any_background(background, scene):
    gt = scene.analyze(Framing(zoom=1.03, shift=(0.01, 0), canvas=(1.5, 1)).apply(scene.edit("logo", background)))
    logo = create_logo_mask(scene.rgba[..., 3:])[..., 0]
    paint_mask = scene.to_view_mask(gt.paint_mask)
    assert paint_mask[logo > 0.9].mean() > 0.95
    assert not paint_mask[ndimage.distance_transform_edt(logo == 0) > 5].any()


@pytest.mark.parametrize("removal", ["padding", "background", "transparency"])
def test_missing_part_is_neither_paint_nor_evidence(removal, scene):
    image = Framing().apply(scene.edit("logo", "white" if removal == "background" else "black")).convert("RGBA")
    if removal == "padding":
        image = ImageOps.expand(image.crop((0, 0, SIZE, 150)), (0, 0, 0, 70), "gray")
    else:
        ImageDraw.Draw(image).rectangle((0, 150, SIZE, SIZE), "white" if removal == "background" else (0, 0, 0, 0))
    gt = scene.analyze(image, "gt.png")
    assert not scene.to_view_mask(gt.paint_mask)[130:].any()
    assert not scene.to_view_mask(gt.confidence > 0.1)[150:].any()
    assert scene.to_view_mask(gt.confidence > 0.9)[130:140, 80:110].all()


def test_restyle_is_recovered_up_to_the_silhouette(scene):
    expected = scene.edit("gradient map")
    gt = scene.analyze(Framing(canvas=(1.5, 1)).apply(scene.edit("gradient map", "gradient")), "gt.png")
    assert np.abs(gt.image.numpy() - expected)[scene.rgba[..., 3] > 0.5].max() < 0.06


def test_mirrored_image_is_refused(scene):
    with pytest.raises(SplatwardError, match="is mirrored"):
        scene.match(ImageOps.mirror(Framing().apply(scene.edit("gradient map"))))


def test_unrelated_image_has_no_match(scene):
    assert scene.match(Image.effect_mandelbrot((SIZE, SIZE), (-2, -1.5, 1, 1.5), 50))[1] is None
