"""Detection of paint in a GT image, and its back-projection onto the Gaussians."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms, ImageDraw

import splatward
from helpers.scenes import create_ball_columns, get_dataset_path, write_ply
from splatward.editing.gt_image import analyze_gt_image
from splatward.jobs.common.image_input import read_image
from splatward.rendering import Gaussians, render
from splatward_core import SplatwardError, create_automatic_rig, read_cameras, read_splats, write_cameras

DISC_COLOR = (220, 20, 40)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
EXIF_ROTATE_CLOCKWISE = 6


def draw_paint(image, x=96, y=140):
    """Return a copy of `image` with a disc above (x, y) and text below it."""
    image = image.copy()
    draw = ImageDraw.Draw(image)
    draw.ellipse((x - 16, y - 34, x + 16, y - 2), fill=DISC_COLOR)
    draw.text((x, y + 14), "SOLD", fill=(10, 90, 10), font_size=20, anchor="mm")
    return image


def to_tensor(image):
    return torch.from_numpy(np.array(image)) / 255


def compute_paint_magnitude(image):
    """Return how much `draw_paint` changes each pixel [H, W] of `image`."""
    return (to_tensor(draw_paint(image)) - to_tensor(image)).abs().amax(2)


def render_file(path, camera):
    return render(Gaussians.from_splats(read_splats(path)), camera)[0].clamp(0, 1)


def compute_psnr(error):
    return -10 * float(error.square().mean().log10())


def analyze_file(path, vase_view):
    scene, cameras_path, _ = vase_view
    return analyze_gt_image(read_image(path), Gaussians.from_splats(read_splats(scene)), read_cameras(cameras_path)[0])


def run_paint_over(scene, cameras_path, image, directory):
    """Apply `image` to `scene`, and return the path of the result."""
    image.save(directory / "gt.png")
    splatward.edit(scene, directory / "painted.ply", cameras=cameras_path, gt_image=directory / "gt.png")
    return directory / "painted.ply"


def render_view_to_paint(scene, camera, directory):
    """Write `camera` to a file, and return that file's path and the render job's image."""
    cameras_path = directory / "camera.json"
    write_cameras([camera], cameras_path)
    return cameras_path, Image.open(splatward.render(scene, directory, cameras=cameras_path).files[0])


def save_16_bit_png(image, path):
    """Write 16-bit RGB by the PNG specification, because Pillow cannot."""

    def encode_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    scanlines = b"".join(b"\0" + row.tobytes() for row in (np.array(image).astype(int) * 257).astype(">u2"))
    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", *image.size, 16, 2, 0, 0, 0))
    pixel_data = encode_chunk(b"IDAT", zlib.compress(scanlines))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixel_data + encode_chunk(b"IEND", b""))


def save_jpeg_as_png(image, path):
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=75)
    Image.open(stream).save(path, "PNG")


def save_rotated_jpeg(image, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ROTATE_CLOCKWISE
    image.rotate(90, expand=True).save(path, "JPEG", quality=92, exif=exif)


SAVE_FUNCTIONS = {
    "PNG": lambda image, path: image.save(path, "PNG"),
    "RGBA": lambda image, path: image.convert("RGBA").save(path, "PNG"),
    "ICC profile": lambda image, path: image.save(path, "PNG", icc_profile=SRGB_PROFILE),
    "16-bit": save_16_bit_png,
    "Lanczos upsampling": lambda image, path: image.resize((384, 512), Image.Resampling.LANCZOS).save(path, "PNG"),
    "nearest upsampling": lambda image, path: image.resize((384, 512), Image.Resampling.NEAREST).save(path, "PNG"),
    "downsampling": lambda image, path: image.resize((143, 190), Image.Resampling.BILINEAR).save(path, "PNG"),
    "JPEG 90": lambda image, path: image.save(path, "JPEG", quality=90),
    "JPEG 50": lambda image, path: image.save(path, "JPEG", quality=50),
    "JPEG, then PNG": save_jpeg_as_png,
    "resized JPEG": lambda image, path: image.resize((300, 400), Image.Resampling.LANCZOS).save(path, "JPEG"),
    "EXIF rotation": save_rotated_jpeg,
    "WebP": lambda image, path: image.save(path, "WEBP", quality=80),
}


@pytest.mark.parametrize("encoding", SAVE_FUNCTIONS)
def test_encoding_noise_is_not_detected_as_paint(encoding, vase_view, tmp_path):
    SAVE_FUNCTIONS[encoding](vase_view[2], tmp_path / "gt")
    assert not analyze_file(tmp_path / "gt", vase_view).paint_mask.any()


@pytest.mark.parametrize("encoding", SAVE_FUNCTIONS)
def test_paint_is_detected_in_every_encoding(encoding, vase_view, tmp_path):
    SAVE_FUNCTIONS[encoding](draw_paint(vase_view[2]), tmp_path / "gt")
    paint_mask = analyze_file(tmp_path / "gt", vase_view).paint_mask
    magnitude = compute_paint_magnitude(vase_view[2])
    actual = torch.nn.functional.interpolate(paint_mask[None, None].float(), magnitude.shape, mode="area")[0, 0] >= 0.5
    is_far_from_paint = torch.nn.functional.max_pool2d(magnitude[None], 9, 1, 4)[0] == 0
    assert actual[magnitude > 0.25].float().mean() > 0.97
    assert not actual[is_far_from_paint].any()


@pytest.mark.parametrize("composition", ["paint layer", "transparent background", "white background"])
def test_alpha_and_background_are_not_detected_as_paint(composition, vase_view, tmp_path):
    scene, cameras_path, view_image = vase_view
    image, alpha = render(Gaussians.from_splats(read_splats(scene)), read_cameras(cameras_path)[0])
    rgba = {
        "paint layer": torch.zeros(256, 192, 4),
        "transparent background": torch.cat([image / alpha.clamp_min(1e-6), alpha], dim=2),
        "white background": torch.cat([image + 1 - alpha, torch.ones_like(alpha)], dim=2),
    }[composition]
    draw_paint(Image.fromarray((255 * rgba.clamp(0, 1)).round().byte().numpy())).save(tmp_path / "gt.png")
    gt = analyze_file(tmp_path / "gt.png", vase_view)
    magnitude = compute_paint_magnitude(view_image)
    assert gt.paint_mask[magnitude > 0.05].all()
    assert not gt.paint_mask[magnitude == 0].any()
    assert (gt.image - to_tensor(draw_paint(view_image)))[gt.paint_mask].abs().mean() < 0.01


def test_faint_tint_is_applied(vase_view, tmp_path):
    scene, cameras_path, view_image = vase_view
    pixels = np.array(view_image).astype(int)
    pixels[120:170, 70:120, 0] += 5
    output_path = run_paint_over(scene, cameras_path, Image.fromarray(pixels.clip(0, 255).astype("u1")), tmp_path)
    change = 255 * (render_file(output_path, read_cameras(cameras_path)[0]) - to_tensor(view_image))
    assert change[125:165, 75:115].mean((0, 1)).tolist() == pytest.approx([5, 0, 0], abs=0.5)


@pytest.fixture(scope="module")
def painted_vase_path(vase_view, tmp_path_factory):
    scene, cameras_path, view_image = vase_view
    return run_paint_over(scene, cameras_path, draw_paint(view_image), tmp_path_factory.mktemp("painted"))


def test_gt_view_reproduces_the_paint(painted_vase_path, vase_view):
    _, cameras_path, view_image = vase_view
    paint_mask = compute_paint_magnitude(view_image) > 0
    error = render_file(painted_vase_path, read_cameras(cameras_path)[0]) - to_tensor(draw_paint(view_image))
    assert compute_psnr(error[paint_mask]) > 30
    assert compute_psnr(error[~paint_mask]) > 45


@pytest.mark.parametrize(("propagate", "expected"), [("auto", "all"), ("visible", "visible")])
def test_restyle_reaches_the_far_side_unless_propagate_is_visible(propagate, expected, vase_view, tmp_path):
    scene, cameras_path, view_image = vase_view
    Image.fromarray(np.array(view_image)[..., ::-1]).save(tmp_path / "gt.png")
    options = {"cameras": cameras_path, "gt_image": tmp_path / "gt.png", "picture": tmp_path / "comparison.png"}
    result = splatward.edit(scene, tmp_path / "edited.ply", propagate=propagate, draft=True, **options)
    far_camera = read_cameras(cameras_path)[0].with_orbit(np.zeros(3), 180)
    original = render_file(scene, far_camera)
    expected_image = original.flip(2) if expected == "all" else original
    assert result.summary["propagation"] == expected
    assert compute_psnr(render_file(tmp_path / "edited.ply", far_camera) - expected_image) > 30
    assert Image.open(tmp_path / "comparison.png").height == (1024 if expected == "all" else 512)


def test_far_side_is_bit_identical(painted_vase_path, vase_view):
    scene, cameras_path, _ = vase_view
    original = read_splats(scene)
    is_far = original.positions @ read_cameras(cameras_path)[0].position < 0
    assert read_splats(painted_vase_path).rows[: len(original)][is_far].tobytes() == original.rows[is_far].tobytes()


@pytest.mark.parametrize("degrees", [-30, 30])
def test_paint_stays_on_the_surface_in_other_views(degrees, painted_vase_path, vase_view):
    scene, cameras_path, _ = vase_view
    camera = read_cameras(cameras_path)[0]
    positions = read_splats(scene).positions
    is_under_disc = np.linalg.norm(camera.project(positions)[0] - (96, 122), axis=1) < 12
    is_under_disc &= positions @ camera.position >= 0
    other_camera = camera.with_orbit(np.zeros(3), degrees)
    x, y = other_camera.project(positions[is_under_disc])[0].astype(int).T
    actual = render_file(painted_vase_path, other_camera)[y, x]
    assert (actual - torch.tensor(DISC_COLOR) / 255).abs().mean() < 0.04


def test_text_finer_than_a_real_scan_splits_its_gaussians(tmp_path):
    scene = get_dataset_path("playbot.ply")
    original = read_splats(scene)
    camera = create_automatic_rig(original).held_out[2]
    cameras_path, view_image = render_view_to_paint(scene, camera, tmp_path)
    gt_image = draw_paint(view_image, 256, 340)
    output_path = run_paint_over(scene, cameras_path, gt_image, tmp_path)
    expected = to_tensor(gt_image)
    paint_mask = (expected != to_tensor(view_image)).any(2)
    assert compute_psnr((render_file(output_path, camera) - expected)[paint_mask]) > 30
    assert (read_splats(output_path).log_scales[: len(original)].sum(1) < original.log_scales.sum(1)).any()


def test_paint_on_very_large_gaussians_stays_local(tmp_path):
    scene = write_ply(tmp_path / "scene.ply", create_ball_columns(12, size=0.9))
    camera = create_automatic_rig(read_splats(scene)).held_out[0]
    cameras_path, view_image = render_view_to_paint(scene, camera, tmp_path)
    output_path = run_paint_over(scene, cameras_path, draw_paint(view_image, 256, 256), tmp_path)
    change = (render_file(output_path, camera) - render_file(scene, camera)).abs()
    assert change[200:310].max() > 0.2
    assert change[:200].max() < 0.01
    assert change[310:].max() < 0.01


@pytest.fixture(scope="module")
def painted_view_7_path(vase_view, tmp_path_factory):
    directory = tmp_path_factory.mktemp("view_7")
    view_paths = splatward.render(vase_view[0], directory / "views", resolution=192).files
    draw_paint(Image.open(view_paths[7]), 96, 110).save(directory / "gt.png")
    return directory / "gt.png"


def test_gt_view_is_inferred_from_the_image(painted_view_7_path, vase_view, tmp_path):
    result = splatward.edit(vase_view[0], tmp_path / "painted.ply", gt_image=painted_view_7_path)
    assert result.summary["gt_view"] == 7


def test_wrong_gt_view_is_rejected(painted_view_7_path, vase_view, tmp_path):
    with pytest.raises(SplatwardError, match="shows view 7, not view 8"):
        splatward.edit(vase_view[0], tmp_path / "painted.ply", gt_image=painted_view_7_path, gt_view=8)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda image, path: image.crop((0, 0, 192, 200)).save(path), "There is no paint"),
        (lambda image, path: image.save(path, "JPEG"), "There is no paint"),
        (lambda image, path: path.write_bytes(b"plain text"), "is not an image"),
        (lambda image, path: None, "does not exist"),
    ],
)
def test_invalid_gt_image_raises_and_writes_nothing(save, message, vase_view, tmp_path):
    scene, cameras_path, view_image = vase_view
    save(view_image, tmp_path / "gt.png")
    with pytest.raises(SplatwardError, match=message):
        splatward.edit(scene, tmp_path / "painted.ply", cameras=cameras_path, gt_image=tmp_path / "gt.png")
    assert not (tmp_path / "painted.ply").exists()
