"""Measure how well edited and reframed images are aligned with their views, and how often the decision is wrong.

    python -m benchmarks.registration SCENE OTHER_SCENE ... [--repeats N] [--output DIR]

Each image is a JPEG without metadata. The scenes serve as each other's "another asset".
"""

import argparse
import itertools
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage
from tests.helpers.returned_images import BACKGROUNDS, EDITS, FRAMINGS, Framing, create_logo_mask, edit_view

from splatward.editing.gt_image import GtImage, analyze_gt_image
from splatward.editing.input_image import InputImage
from splatward.editing.view_matching import View, ViewMatch, ViewMatcher
from splatward.jobs.common.alignment_report import create_alignment_row
from splatward.jobs.common.image_input import read_image
from splatward.planning.cache import load_automatic_rig
from splatward.rendering import Gaussians
from splatward_core import SplatwardError, read_splats

JPEG_QUALITY = 85
OPAQUE_ALPHA = 0.9
PAINT_TOLERANCE = 4  # pixels: a detection farther from the logo is false


@dataclass
class Scene:
    name: str
    gaussians: Gaussians
    views: list[View]
    matcher: ViewMatcher


def load_scene(path: Path) -> Scene:
    splats = read_splats(path).with_local_origin()
    gaussians = Gaussians.from_splats(splats)
    views = [View(camera, index) for index, camera in enumerate(load_automatic_rig(splats, "auto", None).training)]
    return Scene(path.stem, gaussians, views, ViewMatcher(gaussians, views, lambda: None))


def save_and_read(image: Image.Image) -> InputImage:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "returned.jpg")
        image.save(path, quality=JPEG_QUALITY)
        return read_image(path)


def find_match(matcher: ViewMatcher, image: InputImage, expected_views: list[View]) -> ViewMatch | None:
    try:
        return matcher.find_match(image, expected_views)
    except SplatwardError:
        return None


def measure_error(match: ViewMatch, framing: Framing, reference: np.ndarray) -> float:
    """Return the mean distance from the true position over the asset's visible pixels, in pixels of the view."""
    size = np.array(reference.shape[1::-1])
    points = (np.argwhere(reference[..., 3] > OPAQUE_ALPHA)[::7, ::-1] + 0.5) / size
    image_points = match.registration.warp.transform_points(points)
    is_visible = (np.abs(image_points - 0.5) < 0.5).all(axis=1)
    return float(np.linalg.norm((framing.to_view_points(image_points) - points)[is_visible] * size, axis=1).mean())


def measure_paint(gt: GtImage, reference: np.ndarray) -> tuple[float, float]:
    """Return the fraction of the logo that is detected, and the fraction of the asset that is falsely detected."""
    resized = Image.fromarray(gt.paint_mask.numpy()).resize(reference.shape[1::-1], Image.Resampling.NEAREST)
    paint_mask = np.asarray(resized)
    logo = create_logo_mask(reference[..., 3:])[..., 0]
    is_far = ndimage.distance_transform_edt(logo == 0) > PAINT_TOLERANCE
    return paint_mask[logo > OPAQUE_ALPHA].mean(), paint_mask[is_far].sum() / (reference[..., 3] > OPAQUE_ALPHA).sum()


def measure_true_images(scenes: list[Scene], repeats: int, output_directory: Path | None) -> None:
    """Print the errors for images that show a view. The view's number is given for every other one."""
    generator = np.random.default_rng(0)
    errors = defaultdict(list)
    counts = Counter()
    edits = itertools.cycle(EDITS)
    for scene, _, (framing_name, framing) in itertools.product(scenes, range(repeats), FRAMINGS.items()):
        view = scene.views[generator.integers(len(scene.views))]
        edit = next(edits)
        background = str(generator.choice(BACKGROUNDS))
        reference = scene.matcher.render_reference(view)
        image = save_and_read(framing.apply(edit_view(reference, edit, background, generator)))
        is_given = bool(generator.integers(2))
        start_time = time.process_time()
        match = find_match(scene.matcher, image, [view] if is_given else [])
        outcome = "refused" if match is None else "right view" if match.view == view else "wrong view"
        counts["given" if is_given else "searched", outcome] += 1
        line = f"{scene.name} view {view.index} given={is_given}, {framing_name}, {edit} on {background}: {outcome}"
        if outcome == "right view":
            errors[framing_name].append(measure_error(match, framing, reference))
            line += f", score {match.registration.score:.2f}, error {errors[framing_name][-1]:.2f} px"
            line += f", {time.process_time() - start_time:.1f} s"
            if edit == "logo" or output_directory:
                gt = analyze_gt_image(image, scene.gaussians, view.camera, match.registration)
            if edit == "logo":
                line += ", logo found {:.1%}, false paint {:.2%}".format(*measure_paint(gt, reference))
            if output_directory:
                create_alignment_row(image, match, reference, gt).save(output_directory / f"{counts.total():03}.jpg")
        print(line, flush=True)
    print("\n| Framing | Median error, px | Largest |\n| --- | --- | --- |")
    for name, values in errors.items():
        print(f"| {name} | {np.median(values):.2f} | {max(values):.2f} |")
    print(dict(counts))


def measure_false_images(scenes: list[Scene], repeats: int) -> None:
    """Print how many images are accepted for a view that they do not show. No view of the rig shows them either."""
    generator = np.random.default_rng(1)
    counts = defaultdict(Counter)
    for (index, scene), _ in itertools.product(enumerate(scenes), range(repeats)):
        view = scene.views[generator.integers(len(scene.views))]
        other_scene = scenes[index - 1]
        nearest_view = min(
            (other for other in scene.views if other != view),
            key=lambda other: np.linalg.norm(other.camera.position - view.camera.position),
        )
        references = {
            "mirrored": scene.matcher.render_reference(view),
            "the nearest other view": scene.matcher.render_reference(nearest_view),
            "another asset": other_scene.matcher.render_reference(
                other_scene.views[view.index % len(other_scene.views)]
            ),
        }
        matcher = ViewMatcher(scene.gaussians, [view], lambda: None)
        for kind, reference in references.items():
            edited = edit_view(reference, generator.choice(list(EDITS)), generator.choice(BACKGROUNDS), generator)
            image = Framing().apply(edited)
            match = find_match(matcher, save_and_read(ImageOps.mirror(image) if kind == "mirrored" else image), [view])
            counts[kind]["refused" if match is None else "accepted"] += 1
            if match is not None:
                print(f"{scene.name} view {view.index} accepted {kind}, score {match.registration.score:.2f}")
    print({kind: dict(count) for kind, count in counts.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="+", type=Path)
    parser.add_argument("--repeats", type=int, default=3, help="images of each framing in each scene")
    parser.add_argument("--output", type=Path, help="write each alignment image in this directory")
    arguments = parser.parse_args()
    if len(arguments.scenes) < 2:
        parser.error("give at least two scenes")
    if arguments.output:
        arguments.output.mkdir(parents=True, exist_ok=True)
    scenes = [load_scene(path) for path in arguments.scenes]
    measure_true_images(scenes, arguments.repeats, arguments.output)
    measure_false_images(scenes, 2 * arguments.repeats)


if __name__ == "__main__":
    main()
