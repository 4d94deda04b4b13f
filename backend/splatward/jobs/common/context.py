"""The argument that every job's handler receives beside its settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...engine.checkpoint import Checkpoint
from ...engine.progress import ProgressReporter

# A handler's JSON-serializable result, which becomes `Result.summary`. Its "report" lines are shown to the user.
Summary = dict[str, Any]


@dataclass(frozen=True)
class JobContext:
    """The files of one attempt at a job, and the objects through which it reports and saves its progress."""

    inputs: Mapping[str, Path]  # by role, as in `JobSpec.inputs`; an optional input that was not given is absent
    output_directory: Path  # exists, and is empty
    progress: ProgressReporter
    checkpoint: Checkpoint  # a job is resumable if it passes this to its `TrainingLoop`
    plan_directory: Path | None = None  # the cache of camera plans; by default in SPLATWARD_HOME
