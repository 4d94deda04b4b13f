"""The CPU time of the quick check, side by side with another checkout."""

import argparse
import tempfile
from pathlib import Path

from .checkouts import run_in_checkout
from .tables import print_header, print_row
from .timing import REPOSITORY_ROOT

EVALUATE_CODE = """
import time
splatward.evaluate(*keywords["paths"])
print(time.process_time())
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", type=Path)
    parser.add_argument("protected", type=Path)
    parser.add_argument("--baseline", type=Path, help="the root of another checkout")
    parser.add_argument("--float32", action="store_true", help="run as on a CPU without bfloat16")
    arguments = parser.parse_args()
    checkouts = {"this": REPOSITORY_ROOT} | ({"baseline": arguments.baseline} if arguments.baseline else {})
    print_header("checkout", "CPU seconds")
    for name, checkout in checkouts.items():
        with tempfile.TemporaryDirectory() as directory:
            keywords = {"paths": [arguments.original, arguments.protected, Path(directory, "report")]}
            output = run_in_checkout(checkout, EVALUATE_CODE, keywords, float32=arguments.float32)
        print_row(name, f"{float(output):.0f}")


if __name__ == "__main__":
    main()
