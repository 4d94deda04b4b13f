"""The networks' fraction of a protection step and, on a GPU, the time and memory of protecting and of editing."""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

import splatward
from splatward.models.editors.instruct_pix2pix import InstructPix2PixEditor
from splatward.planning.cache import load_automatic_rig
from splatward.protection.base import ProtectionContext
from splatward.protection.methods.baked import BakedMethod
from splatward.protection.objectives import LossFn
from splatward.protection.registry import create_context
from splatward.rendering import Gaussians, select_render_device
from splatward.rendering.rasterizers import cuda_self_test, gsplat_backend, selection
from splatward_core import ProtectSettings, Status, create_automatic_rig, read_splats

from .cameras import resample_scene
from .tables import print_header, print_row
from .timing import tile_scene, write_tiled_scene
from .true_size import create_random_pipeline

SECTIONS = ("shares", "protect", "edit")
PROTECTION_STEP_COUNT = 200
SMALL_GPU_BYTES = 7.5e9  # what the driver and a desktop leave of 8 GiB
SHORT_EDIT_SETTINGS = {"views": 3, "gt_iterations": 2, "view_iterations": 1, "update_steps": 200}


def get_synchronized_time() -> float:
    """Return the time in seconds, after the GPU has finished its queued work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def create_pixel_loss(original: Tensor, alpha: Tensor) -> LossFn:
    """Return a loss that needs no network, with which a step does only its other work."""
    return lambda image: -(image - original).square().sum()


class StageTimer:
    """Accumulates the time that a job spends in each stage, in the order in which the stages start."""

    def __init__(self) -> None:
        self.stage_seconds: dict[str, float] = defaultdict(float)
        self._stage = "Before the first stage"
        self._stage_start_time = get_synchronized_time()

    def update_status(self, status: Status) -> None:
        if status.stage != self._stage:
            self.finish_stage()
            self._stage = status.stage

    def finish_stage(self) -> None:
        end_time = get_synchronized_time()
        self.stage_seconds[self._stage] += end_time - self._stage_start_time
        self._stage_start_time = end_time


class JobMeasurement(NamedTuple):
    stage_seconds: dict[str, float]
    peak_gpu_bytes: int


def measure_step_seconds(context: ProtectionContext, step_count: int, get_time: Callable[[], float]) -> float:
    """Return the mean time of a step. Each call renders the same views."""
    context.rng.bit_generator.state = np.random.default_rng(0).bit_generator.state
    context.camera_sampler.set_remaining_camera_indices([])
    iterations = BakedMethod(context).iterate()
    next(iterations)  # The first step warms the caches, and is excluded.
    start_time = get_time()
    list(islice(iterations, step_count))
    return (get_time() - start_time) / step_count


def benchmark_step_fractions(
    source_path: Path, gaussian_counts: Sequence[int], step_count: int, *, resample: bool, cpu_time: bool
) -> None:
    """Print the time of a default protection's step, and that of the same step without the encoder and LPIPS."""
    get_time = time.process_time if cpu_time else get_synchronized_time
    source = read_splats(source_path)
    planned_rig = load_automatic_rig(source, "auto") if resample else None
    print_header("Gaussians", "seconds a step", "without the networks", "fraction")
    for gaussian_count in gaussian_counts:
        splats = (resample_scene if resample else tile_scene)(source, gaussian_count)
        gaussians = Gaussians.from_splats(splats, select_render_device())
        rig = planned_rig or create_automatic_rig(splats)
        context = create_context(gaussians, splats, rig, ProtectSettings(seed=0))
        context_without_networks = replace(context, objective=create_pixel_loss, vgg=None)
        for camera in rig.training:  # A whole run finds each camera's surface once.
            context.camera_sampler.get_surface(camera)
        seconds = measure_step_seconds(context, step_count, get_time)
        other_seconds = measure_step_seconds(context_without_networks, step_count, get_time)
        print_row(f"{gaussian_count:,}", f"{seconds:.3f}", f"{other_seconds:.3f}", f"{other_seconds / seconds:.0%}")


def measure_job(run_job: Callable[..., object], scene_path: Path, **settings: object) -> JobMeasurement:
    """Run the API function `run_job` on the GPU."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    timer = StageTimer()
    run_job(scene_path, scene_path.with_name("out.ply"), progress=timer.update_status, **settings)
    timer.finish_stage()
    return JobMeasurement(timer.stage_seconds, torch.cuda.max_memory_reserved())


def print_job(name: str, measurement: JobMeasurement, target: str = "") -> None:
    print_row(name, f"{sum(measurement.stage_seconds.values()):.0f}", f"{measurement.peak_gpu_bytes / 1e9:.1f}", target)


def print_stages(measurement: JobMeasurement) -> None:
    for stage, seconds in measurement.stage_seconds.items():
        print_row(f"stage: {stage}", f"{seconds:.1f}", "", "")


def benchmark_protection(source_path: Path, scene_path: Path) -> None:
    """Print the time and memory of protections without gsplat: on the CUDA kernels, and on plain torch."""
    kernels_reason = cuda_self_test.get_kernels_unavailable_reason()
    if kernels_reason:
        print_row(f"The CUDA kernels are not used, because {kernels_reason}.", "", "", "")
    with patch.object(gsplat_backend, "get_gsplat_unavailable_reason", lambda: "it is disabled for this benchmark"):
        write_tiled_scene(source_path, 10_000, scene_path)
        measure_job(splatward.protect, scene_path, steps=3)  # This loads the networks.
        write_tiled_scene(source_path, 1_000_000, scene_path)
        measurement = measure_job(splatward.protect, scene_path, steps=PROTECTION_STEP_COUNT)
        print_job(f"{PROTECTION_STEP_COUNT} steps on 1M Gaussians at 512 px", measurement, "8 s on an H100")
        print_stages(measurement)
        with patch.dict(os.environ, {selection.RENDERER_VARIABLE: "torch"}):
            print_job(
                "the same on plain torch", measure_job(splatward.protect, scene_path, steps=PROTECTION_STEP_COUNT)
            )
        write_tiled_scene(source_path, 3_000_000, scene_path)
        print_job("a default protection of 3M Gaussians", measure_job(splatward.protect, scene_path), "6 GB")


def benchmark_editing(source_path: Path, scene_path: Path, editor: str | None) -> None:
    """Print the time of each stage of a default edit, and the memory of a short edit on a small GPU."""
    if editor is None:
        editor = str(scene_path.with_name("editor"))
        create_random_pipeline(torch.device("cuda"), torch.bfloat16).save_pretrained(editor)
    write_tiled_scene(source_path, 500_000, scene_path)
    settings = {"prompt": "make it bronze", "editor": editor}
    measurement = measure_job(splatward.edit, scene_path, **settings)
    print_job("an edit of 500,000 Gaussians", measurement, "20 s of fine-tuning on an H100")
    print_stages(measurement)

    _, total_gpu_bytes = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(min(SMALL_GPU_BYTES / total_gpu_bytes, 1.0))
    with patch.object(InstructPix2PixEditor, "_has_memory_for_cuda_graphs", lambda self, pixel_count: False):
        measurement = measure_job(splatward.edit, scene_path, **SHORT_EDIT_SETTINGS, **settings)
    print_job("a short edit, as on a card of 8 GB", measurement, "8 GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path)
    parser.add_argument(
        "--counts", type=int, nargs="+", default=[30_000, 500_000, 5_000_000], help="numbers of Gaussians, for shares"
    )
    parser.add_argument("--steps", type=int, default=8, help="the number of timed steps, for shares")
    parser.add_argument("--resample", action="store_true", help="for shares, resample the scene and plan its cameras")
    parser.add_argument("--cpu-time", action="store_true", help="for shares, report CPU time instead of elapsed time")
    parser.add_argument("--editor", help="by default, random weights of InstructPix2Pix's true size")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="the sections to run")
    arguments = parser.parse_args()
    if "shares" in arguments.only:
        benchmark_step_fractions(
            arguments.scene, arguments.counts, arguments.steps, resample=arguments.resample, cpu_time=arguments.cpu_time
        )
        print()
    if set(arguments.only) == {"shares"}:
        return
    if not torch.cuda.is_available():
        print("The sections protect and edit need a CUDA GPU, and were not run.")
        return
    print_header("job", "seconds", "GPU memory, GB", "target")
    with tempfile.TemporaryDirectory() as temporary_directory:
        scene_path = Path(temporary_directory, "scene.ply")
        if "protect" in arguments.only:
            benchmark_protection(arguments.scene, scene_path)
        if "edit" in arguments.only:
            benchmark_editing(arguments.scene, scene_path, arguments.editor)


if __name__ == "__main__":
    main()
