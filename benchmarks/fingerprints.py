"""How visible a fingerprint is, what it survives, how wrong keys score, and how long a trace takes."""

import argparse
import hashlib
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import stats

import splatward
from splatward.engine.progress import ProgressReporter
from splatward.evaluation.assessment import AssessmentOptions, ProtectionAssessor
from splatward.evaluation.noise_baseline import create_noise_baseline
from splatward.evaluation.reference_views import ReferenceViews
from splatward.planning.planner import create_plan
from splatward.rendering import Gaussians
from splatward_core import (
    POSITION_COLUMNS,
    EditSettings,
    ProtectSettings,
    Registry,
    Splats,
    prepare_for_delivery,
    read_splats,
    write_splats,
)
from splatward_core.fingerprints.cloud import Cloud
from splatward_core.fingerprints.descriptors import ALL_DESCRIPTORS
from splatward_core.fingerprints.embedding import Reference, embed_fingerprint
from splatward_core.fingerprints.registration import SuspectIndex
from splatward_core.fingerprints.registry import Recipient
from splatward_core.fingerprints.scoring import compute_weights, compute_z_scores
from splatward_core.fingerprints.tracing import trace_cloud

from . import fingerprint_attacks as attacks
from .cameras import resample_scene
from .tables import print_header, print_row

RECIPIENT_COUNT = 1000
WRONG_KEY_COUNT = 10_000
ATTACK_GROUPS = ("convert", "noise", "restyle", "update", "retrain")
PACKED_FORMATS = ("compressed.ply", "sog", "spz", "splat")
JITTER_LEVELS = (0.1, 0.3, 1)  # in standard deviations of each Gaussian
CROP_FRACTION = 0.1
VIEW_SIZE = 512  # pixels
RETRAINED_GAUSSIAN_COUNT = 20_000


def create_key(index: int) -> bytes:
    """Return a reproducible key, so that cached suspects stay valid."""
    return hashlib.sha256(f"recipient {index}".encode()).digest()


class Sale:
    """An asset, and the copy of recipient 0. Slow suspects are cached in `directory`."""

    def __init__(self, name: str, splats: Splats, directory: Path) -> None:
        self.name = name
        self.directory = directory
        self.splats = prepare_for_delivery(splats, name, anyway=True)
        self.reference = Reference.from_splats(self.splats)
        self.copy = self.create_copy(0)

    def create_copy(self, index: int) -> Splats:
        return embed_fingerprint(self.splats, self.reference, create_key(index))

    def register_recipients(self, count: int) -> None:
        """Make SPLATWARD_HOME a directory whose registry lists `count` recipients of this asset, named by number."""
        os.environ["SPLATWARD_HOME"] = str(self.directory / f"{self.name}-{self.reference.identifier}-{count}")
        registry = Registry()
        for index in range(len(registry.list_deliveries()), count):
            recipient = Recipient(str(index), create_key(index), "2000-01-01")
            registry.add_delivery(recipient, self.reference, self.name, self.name, digest="")

    def pack(self, splats: Splats, format_name: str) -> Splats:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, f"suspect.{format_name}")
            write_splats(splats, path)
            return read_splats(path)

    def load_cached(self, label: str, create_splats: Callable[[], Splats]) -> Splats:
        path = self.directory / f"{self.name}-{label}.ply"
        if not path.exists():
            write_splats(create_splats(), path)
        return read_splats(path)

    def average_copies(self, count: int) -> Splats:
        positions = np.mean([self.create_copy(index).file_positions for index in range(count)], axis=0)
        return self.splats.with_columns(POSITION_COLUMNS, positions)

    def restyle(self) -> Splats:
        """Return the copy after `splatward edit`, with a bronze render of one view as its GT image."""
        with tempfile.TemporaryDirectory() as directory:
            scene_path = Path(directory, "copy.ply")
            write_splats(self.copy, scene_path)
            image_path = splatward.render(scene_path, Path(directory, "views"), resolution=VIEW_SIZE // 2).files[0]
            pixels = torch.from_numpy(np.array(Image.open(image_path).convert("RGB"))).float()
            Image.fromarray(attacks.map_to_bronze(pixels).clamp(0, 255).byte().numpy()).save(image_path)
            result = splatward.edit(scene_path, Path(directory, "edited.ply"), gt_image=image_path, gt_view=0)
            return read_splats(result.files[0])


def load_sales(arguments: argparse.Namespace) -> Iterator[Sale]:
    for path in arguments.scenes:
        yield Sale(path.name.partition(".")[0], read_splats(path), arguments.output)


def describe_trace(suspect: Splats, expected_count: int) -> str:
    """Return the lowest score of the first `expected_count` recipients, and whether exactly they were named."""
    trace = trace_cloud(Cloud.from_splats(suspect), Registry(), lambda status: None)
    names = {match.delivery.recipient.name for match in trace.matches}
    expected_names = {str(index) for index in range(expected_count)}
    if names - expected_names:
        return f"WRONG: {sorted(names - expected_names)}"
    if not trace.instances:
        return "not found"
    if not expected_count:
        return "nobody"
    z_scores = np.max([instance.z_scores for instance in trace.instances], axis=0)
    lowest_score = z_scores[:expected_count].min()
    return f"{lowest_score:.0f}" if names == expected_names else f"{lowest_score:.1f}, missed"


def iterate_converted_suspects(sale: Sale) -> Iterator[tuple[str, Splats, int]]:
    """Yield each attack's label, its suspect, and the number of recipients who should be named."""
    rng = np.random.default_rng(0)
    copy = sale.copy
    yield "the unmarked asset", sale.splats, 0
    yield "as delivered", copy, 1
    for format_name in PACKED_FORMATS:
        yield f".{format_name}", sale.pack(copy, format_name), 1
    cropped = attacks.apply_similarity(attacks.crop_to_fraction(copy, CROP_FRACTION, rng), rng)
    yield "a similarity, and a crop to a tenth", cropped, 1
    recolored = cropped.with_base_colors(attacks.map_to_bronze(torch.from_numpy(cropped.base_colors)).numpy())
    yield "that, recoloured, as .sog", sale.pack(recolored, "sog"), 1
    yield "that, as .spz instead", sale.pack(recolored, "spz"), 1


def iterate_noisy_suspects(sale: Sale) -> Iterator[tuple[str, Splats, int]]:
    rng = np.random.default_rng(0)
    copy = sale.copy
    yield "a similarity, and a random tenth", attacks.apply_similarity(copy, rng).take(np.arange(len(copy) // 10)), 1
    for count in (2, 10):
        yield f"an average of {count} copies", sale.average_copies(count), count
    for level in JITTER_LEVELS:
        yield f"jitter of {level:g} σ", attacks.add_jitter(copy, level, rng), 1


def iterate_trained_suspects(sale: Sale, resolution: int) -> Iterator[tuple[str, Splats, int]]:
    rng = np.random.default_rng(0)
    step_count = EditSettings().update_steps
    update = partial(attacks.run_3d_update, sale.copy, resolution, step_count)
    updated = sale.load_cached(f"update-{resolution}-{step_count}", update)
    yield "the 3D update", updated, 1
    yield "that, and a similarity", attacks.apply_similarity(updated, rng), 1
    cropped = attacks.crop_to_fraction(updated, CROP_FRACTION, rng)
    yield "that, and a crop to a tenth", attacks.apply_similarity(cropped, rng), 1
    yield "the 3D update, as .sog", sale.pack(updated, "sog"), 1


def iterate_retrained_suspects(sale: Sale, resolution: int) -> Iterator[tuple[str, Splats, int]]:
    step_count = EditSettings().update_steps
    retrain = partial(attacks.retrain_from_renders, sale.copy, resolution, step_count, RETRAINED_GAUSSIAN_COUNT)
    yield "a retraining from renders", sale.load_cached(f"retrained-{resolution}-{step_count}", retrain), 1


def iterate_suspects(sale: Sale, arguments: argparse.Namespace) -> Iterator[tuple[str, Splats, int]]:
    if "convert" in arguments.attacks:
        yield from iterate_converted_suspects(sale)
    if "noise" in arguments.attacks:
        yield from iterate_noisy_suspects(sale)
    if "restyle" in arguments.attacks:
        yield "a restyle by `edit --gt-image`", sale.load_cached("restyle", sale.restyle), 1
    if "update" in arguments.attacks:
        yield from iterate_trained_suspects(sale, arguments.resolution)
    if "retrain" in arguments.attacks:
        yield from iterate_retrained_suspects(sale, arguments.resolution)


def benchmark_robustness(arguments: argparse.Namespace) -> None:
    print_header("Scene", "Suspect", f"z among {RECIPIENT_COUNT:,} recipients")
    for sale in load_sales(arguments):
        sale.register_recipients(RECIPIENT_COUNT)
        for label, suspect, expected_count in iterate_suspects(sale, arguments):
            print_row(sale.name, label, describe_trace(suspect, expected_count))


def benchmark_visibility(arguments: argparse.Namespace) -> None:
    print_header("Scene", "PSNR of the fingerprint", *(f"Of jitter of {level:g} σ" for level in JITTER_LEVELS))
    for sale in load_sales(arguments):
        cameras = [camera.with_resolution(VIEW_SIZE) for camera in create_plan(sale.splats).rig.held_out]
        views = ReferenceViews(Gaussians.from_splats(sale.splats), cameras)
        rng = np.random.default_rng(0)
        copies = [sale.copy, *(attacks.add_jitter(sale.copy, level, rng) for level in JITTER_LEVELS)]
        psnrs = [views.compute_asset_psnr(views.render_images(Gaussians.from_splats(copy))) for copy in copies]
        print_row(sale.name, *(f"{psnr:.1f}" for psnr in psnrs))


def benchmark_protection(arguments: argparse.Namespace) -> None:
    print_header("Scene", "Copy", "PSNR", "Latent shift", "Times noise", "Round-trip damage", "Damage gain")
    settings = ProtectSettings(resolution=arguments.resolution, steps=arguments.steps, seed=0)
    for path in arguments.scenes:
        name = path.name.partition(".")[0]
        protected_path = arguments.output / f"{name}-protected-{settings.resolution}-{settings.steps}.ply"
        if not protected_path.exists():
            splatward.protect(path, protected_path, **settings.to_dict())
        splats = read_splats(path)
        original = Gaussians.from_splats(splats)
        options = AssessmentOptions(arguments.resolution, settings.encoder, settings.perceptual, None)
        progress = ProgressReporter(lambda status: None, lambda image: b"")
        assessor = ProtectionAssessor(original, create_plan(splats).rig, options, progress)
        sale = Sale(name, read_splats(protected_path), arguments.output)
        for label, copy in (("protected", sale.splats), ("and fingerprinted", sale.copy)):
            changed = Gaussians.from_splats(copy)
            assessment = assessor.assess(changed, create_noise_baseline(original, changed, same_rows=True))
            strength = assessment.strengths[settings.encoder[0]]
            damage = assessment.round_trip.metrics
            figures = (strength.latent_shift, strength.times_noise, damage.round_trip_damage, damage.damage_gain)
            print_row(name, label, f"{assessment.image_quality.asset_psnr:.1f}", *(f"{value:.3g}" for value in figures))


def benchmark_null(arguments: argparse.Namespace) -> None:
    thresholds = (2, 3, 4)
    bounds = [f"z ≥ {z} (bound {WRONG_KEY_COUNT * math.exp(-z * z / 2):.0f})" for z in thresholds]
    print_header("Scene", "Suspect", "Mean", "Standard deviation", "Maximum", *bounds, "Kolmogorov-Smirnov p")
    for sale in load_sales(arguments):
        keys = [create_key(index) for index in range(1, WRONG_KEY_COUNT + 1)]
        repeated = sale.copy.take(np.repeat(np.arange(len(sale.copy)), 3))
        suspects = {
            "a copy, each Gaussian three times": repeated,
            "the unmarked asset, as .compressed.ply": sale.pack(sale.splats, "compressed.ply"),
        }
        for label, splats in suspects.items():
            suspect = Cloud.from_splats(splats)
            alignment = SuspectIndex(suspect).find_alignments(sale.reference, ALL_DESCRIPTORS)[0]
            z_scores = compute_z_scores(compute_weights(sale.reference, suspect, alignment), sale.reference, keys)
            moments = [f"{value:.2f}" for value in (z_scores.mean(), z_scores.std(), z_scores.max())]
            counts = [np.count_nonzero(z_scores >= z) for z in thresholds]
            print_row(sale.name, label, *moments, *counts, f"{stats.kstest(z_scores, 'norm').pvalue:.2f}")


def benchmark_speed(arguments: argparse.Namespace) -> None:
    print_header("Scene", "Suspect", "Elapsed", "CPU time", "Verdict")
    for path in arguments.scenes:
        name = f"{path.name.partition('.')[0]}-{arguments.count}"
        sale = Sale(name, resample_scene(read_splats(path), arguments.count), arguments.output)
        sale.register_recipients(RECIPIENT_COUNT)
        suspect_path = arguments.output / "suspect.ply"
        write_splats(attacks.apply_similarity(sale.copy, np.random.default_rng(0)), suspect_path)
        command = [sys.executable, "-m", "splatward", "trace", suspect_path, "-o", arguments.output / f"{name}.html"]
        start_cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        start_time = time.perf_counter()
        verdict = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[0]
        elapsed_seconds = time.perf_counter() - start_time
        cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_seconds
        print_row(name, "a similarity", f"{elapsed_seconds:.0f} s", f"{cpu_seconds:.0f} s", verdict)


BENCHMARKS = {
    "visibility": benchmark_visibility,
    "protection": benchmark_protection,
    "robustness": benchmark_robustness,
    "null": benchmark_null,
    "speed": benchmark_speed,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("scenes", type=Path, nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True, help="cache registries and slow suspects here")
    parser.add_argument("--attacks", nargs="+", choices=ATTACK_GROUPS, default=ATTACK_GROUPS)
    parser.add_argument("--resolution", type=int, default=96, help="of the training and the protection, in pixels")
    parser.add_argument("--steps", type=int, default=60, help="of the protection")
    parser.add_argument("--count", type=int, default=1_000_000, help="of the Gaussians whose trace is timed")
    arguments = parser.parse_args()
    arguments.output = arguments.output.absolute()
    BENCHMARKS[arguments.benchmark](arguments)


if __name__ == "__main__":
    main()
