"""A fuzzer that feeds mutations of valid files and messages to their readers, under limits on memory and time.

Run it in tests/ as `python -m helpers.fuzzing COUNT SEED`. It prints a JSON summary, in which a failure is any outcome
other than a result or a `SplatwardError`.
"""

import argparse
import json
import os
import random
import resource
import signal
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from splatward_core import SplatwardError

from .fuzz_targets import create_targets
from .mutations import ALL_REPLACEMENTS, iterate_json_mutations, mutate_input

_MAX_EXTRA_MEMORY_BYTES = 1 << 30  # beyond the process's size before the first mutation
_INPUT_TIMEOUT_SECONDS = 5


class InputTimeout(BaseException):
    """A reader exceeded its timeout. No handler in the product catches a `BaseException`."""


def _raise_timeout(*_):
    raise InputTimeout


def _limit_memory():
    page_count = int(Path("/proc/self/statm").read_text().split()[0])
    limit = page_count * resource.getpagesize() + _MAX_EXTRA_MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _check_valid_input(target):
    try:
        target.read(target.data)
    except SplatwardError:
        if not target.may_refuse_data:
            raise


def _describe_failure(error):
    """Return the type of `error`, and the product's innermost line in its traceback."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "splatward" in frame.filename]
    location = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else "no line of the product"
    return f"{type(error).__name__} at {location}"


def _iterate_random_inputs(targets, count, seed):
    for index in range(count):
        target = targets[index % len(targets)]
        yield target, f"input {index}", mutate_input(target.name, target.data, random.Random(f"{seed} {index}"))


def _iterate_json_sweep(targets):
    for target in targets:
        for description, data in iterate_json_mutations(target.name, target.data, ALL_REPLACEMENTS):
            yield target, description, data


def _run_inputs(inputs):
    """Read each input, and return the count of each outcome and the first example of each distinct failure."""
    counts = {"read": 0, "refused": 0, "failed": 0}
    failures = {}
    max_seconds = 0
    for target, description, data in inputs:
        start_time = time.perf_counter()
        signal.alarm(_INPUT_TIMEOUT_SECONDS)
        try:
            target.read(data)
            counts["read"] += 1
        except SplatwardError:
            counts["refused"] += 1
        except (Exception, InputTimeout) as error:
            counts["failed"] += 1
            failures.setdefault(_describe_failure(error), f"{target.name}, {description}: {error!s:.200}")
        signal.alarm(0)
        max_seconds = max(max_seconds, time.perf_counter() - start_time)
    return counts | {"max_seconds": round(max_seconds, 2), "failures": failures}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="the number of random inputs")
    parser.add_argument("seed", type=int, help="the seed of the random mutations")
    parser.add_argument("--sweep", action="store_true", help="also try every replacement at every JSON value")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, _raise_timeout)
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["SPLATWARD_HOME"] = f"{temporary_directory}/home"
        # The inputs are nested, so that the replacement "../.." stays inside the temporary directory.
        input_directory = Path(temporary_directory, "fuzzing", "inputs")
        input_directory.mkdir(parents=True)
        targets = create_targets(input_directory)
        for target in targets:
            _check_valid_input(target)
        _limit_memory()
        summary = {"random": _run_inputs(_iterate_random_inputs(targets, arguments.count, arguments.seed))}
        if arguments.sweep:
            summary["sweep"] = _run_inputs(_iterate_json_sweep(targets))
    print(json.dumps(summary, indent=1))


if __name__ == "__main__":
    main()
