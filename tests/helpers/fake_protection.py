"""Protected files made without training, for tests of what happens to a protection afterward."""

import numpy as np

from splatward.batching.csv_report import METRIC_NAMES
from splatward.execution.dispatch import Result
from splatward_core import read_splats, write_splats
from splatward_core.scene.protection_marker import mark_protected

MAX_COLOR_OFFSET = 0.1


def write_protected(source, output, *, grade="strong", draft=False):
    """Write `source` to `output` with a marker and with new random color offsets, and return `output`."""
    splats = read_splats(source)
    offsets = np.random.default_rng().uniform(-MAX_COLOR_OFFSET, MAX_COLOR_OFFSET, (splats.valid_mask.sum(), 3))
    perturbed = splats.with_color_offsets(offsets, splats.valid_mask)
    write_splats(mark_protected(perturbed, draft=draft, grade=grade), output)
    return output


class FakeWorker:
    """A batch worker that reports `grade` for every protection, and counts its calls."""

    def __init__(self):
        self.grade = "strong"
        self.call_count = 0

    def __call__(self, task, on_progress):
        self.call_count += 1
        write_protected(task.inputs["scene"], task.output_path, grade=self.grade, draft=task.settings["draft"])
        summary = {"grade": self.grade, "held_out": dict.fromkeys(METRIC_NAMES, 1.0), "report": []}
        return Result([task.output_path], summary, [])
