"""The time and the 3D IoU of `select`, side by side with another checkout, and the time of further clicks."""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import splatward
from splatward.models.sam.sam2 import load_any_segmenter
from splatward_core import SelectionSettings

from .checkouts import run_in_checkout
from .tables import print_header, print_row
from .timing import REPOSITORY_ROOT

SELECT_CODE = "splatward.select(**keywords)"


def measure_seconds(function: Callable[[], object]) -> str:
    """Call `function`, and return its CPU seconds, with those of its children, and its wall seconds."""
    start_cpu_seconds = sum(os.times()[:4])
    start_time = time.perf_counter()
    function()
    return f"{sum(os.times()[:4]) - start_cpu_seconds:.1f} ({time.perf_counter() - start_time:.1f})"


def format_iou(mask: np.ndarray, expected_mask: np.ndarray) -> str:
    return f"{(mask & expected_mask).sum() / (mask | expected_mask).sum():.2f}"


def compare_checkouts(keywords: dict[str, Any], arguments: argparse.Namespace) -> None:
    """Print the time of each checkout's whole command, and its mask's IoU with this one's and with the known part."""
    known_mask = None
    if arguments.known_box:
        known_path = arguments.output / "known.npy"
        splatward.select(arguments.scene, known_path, cameras=keywords["cameras"], gt_view=0, box=arguments.known_box)
        known_mask = np.load(known_path)
    print_header("checkout", "CPU (wall) seconds", "Gaussians", "IoU with this checkout", "IoU with the known part")
    checkouts = {"this": REPOSITORY_ROOT} | ({"baseline": arguments.baseline} if arguments.baseline else {})
    for name, checkout in checkouts.items():
        outputs = {"out": arguments.output / f"{name}.npy", "picture": arguments.output / f"{name}.png"}
        seconds = measure_seconds(
            partial(run_in_checkout, checkout, SELECT_CODE, keywords | outputs, float32=arguments.float32)
        )
        mask = np.load(outputs["out"])
        known_iou = "" if known_mask is None else format_iou(mask, known_mask)
        print_row(name, seconds, mask.sum(), format_iou(mask, np.load(arguments.output / "this.npy")), known_iou)


def measure_further_clicks(keywords: dict[str, Any], arguments: argparse.Namespace) -> None:
    """Print the time of each job that Blender sends to a warm worker, for a click and two further ones."""
    splatward.select(
        out=arguments.output / "warm.npy", box=(-1e9, -1e9, -1e9, 1e9, 1e9, 1e9), **keywords | {"click": None}
    )
    load_any_segmenter(SelectionSettings.sam)
    further_clicks = {
        "first": {},
        "subtract": {"subtract_click": arguments.subtract},
        "add": {"click": [arguments.click, arguments.add]},
    }
    print_header("click", "first view, CPU (wall) seconds", "then all views")
    for name, settings in further_clicks.items():
        outputs = {"out": arguments.output / f"{name}.npy", "picture": arguments.output / f"{name}.png"}
        select = partial(splatward.select, **keywords | outputs | settings)
        print_row(name, measure_seconds(partial(select, track=False)), measure_seconds(select))


def _parse_numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, help="a directory for the masks and their images")
    parser.add_argument("--baseline", type=Path, help="the root of another checkout")
    parser.add_argument("--view", type=int, help="the view of the clicks")
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--click", type=_parse_numbers, metavar="X,Y")
    prompt.add_argument("--words")
    parser.add_argument("--subtract", type=_parse_numbers, metavar="X,Y", help="a further click within the part")
    parser.add_argument("--add", type=_parse_numbers, metavar="X,Y", help="a further click on another part")
    parser.add_argument("--known-box", type=_parse_numbers, metavar="X,Y,Z,X,Y,Z", help="the expected part")
    parser.add_argument("--float32", action="store_true", help="compare the checkouts as on a CPU without bfloat16")
    arguments = parser.parse_args()
    if (arguments.add or arguments.subtract) and not (arguments.add and arguments.subtract and arguments.click):
        parser.error("--add and --subtract need each other, and --click")
    arguments.output.mkdir(parents=True, exist_ok=True)
    cameras_path = arguments.output / "cameras.json"
    splatward.cameras(arguments.scene, cameras_path)
    keywords = {
        "scene": arguments.scene,
        "cameras": cameras_path,
        "gt_view": arguments.view,
        "click": arguments.click,
        "words": arguments.words or "",
    }
    compare_checkouts(keywords, arguments)
    if arguments.add:
        measure_further_clicks(keywords, arguments)


if __name__ == "__main__":
    main()
