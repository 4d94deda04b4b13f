"""The CPU time of a protection, side by side with another checkout."""

import argparse
import tempfile
from pathlib import Path

from splatward_core.settings.protect import FULL_STEPS

from .checkouts import run_in_checkout
from .tables import print_header, print_row
from .timing import REPOSITORY_ROOT

# It prints the CPU seconds of one step, without the first, and those of the whole process.
PROTECT_CODE = """
import time
step_times = {}
def record_step(status):
    if status.stage == "Protecting" and status.done:
        step_times.setdefault(status.done, time.process_time())
splatward.protect(progress=record_step, **keywords)
first_step, last_step = min(step_times), max(step_times)
print((step_times[last_step] - step_times[first_step]) / (last_step - first_step), time.process_time())
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path)
    parser.add_argument("--baseline", type=Path, help="the root of another checkout")
    parser.add_argument("--steps", type=int, default=FULL_STEPS, help="a shorter run is extrapolated")
    parser.add_argument("--float32", action="store_true", help="run as on a CPU without bfloat16")
    arguments = parser.parse_args()
    checkouts = {"this": REPOSITORY_ROOT} | ({"baseline": arguments.baseline} if arguments.baseline else {})
    print_header("checkout", "a step, seconds", "the rest of the job", f"a job of {FULL_STEPS} steps")
    for name, checkout in checkouts.items():
        with tempfile.TemporaryDirectory() as directory:
            keywords = {"scene": arguments.scene, "out": Path(directory, "out.ply"), "steps": arguments.steps}
            output = run_in_checkout(checkout, PROTECT_CODE, keywords, float32=arguments.float32)
        step_seconds, total_seconds = map(float, output.split())
        other_seconds = total_seconds - arguments.steps * step_seconds
        print_row(
            name, f"{step_seconds:.2f}", f"{other_seconds:.0f}", f"{other_seconds + FULL_STEPS * step_seconds:.0f}"
        )


if __name__ == "__main__":
    main()
