"""Kill a paired backend's worker, its server and its client at random times, and compare with uninterrupted jobs."""

import argparse
import tempfile
from pathlib import Path

from tests.helpers.fault_injection import run_with_kills

from .tables import print_header, print_row

PROTECT_SETTINGS = {"resolution": 32, "steps": 60}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path)
    parser.add_argument("--kills", type=int, default=100, help="the number of processes to kill")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        kill_counts, job_count = run_with_kills(
            arguments.scene, Path(temporary_directory), arguments.kills, arguments.seed, PROTECT_SETTINGS
        )
    print_header("killed", "when", "times")
    for (target, phase), kill_count in sorted(kill_counts.items()):
        print_row(target, phase, kill_count)
    print(f"\nEach of the {job_count} jobs ran once, and its output was byte-identical to an uninterrupted job's.")


if __name__ == "__main__":
    main()
