"""The training loop. It owns checkpoints, progress, previews and cancellation, so that no algorithm has to."""

import itertools
import logging
import math
import os
import time
from collections.abc import Callable, Sequence

from torch import Tensor

from .checkpoint import Checkpoint, CheckpointMismatchError, Snapshot
from .phase import Phase, StateDict
from .progress import ProgressReporter
from .state_loading import check_keys

logger = logging.getLogger(__name__)

SAVE_INTERVAL_SECONDS = float(os.environ.get("SPLATWARD_CHECKPOINT_SECONDS", 10))
MAX_SAVE_TIME_FRACTION = 0.05  # the interval grows if saving would take more of the run time than this

MIN_PROBED_ITERATION_COUNT = 20  # a shorter run is not worth a timing probe
_PROBE_FRACTION = 0.02  # of a run's iterations
_MAX_PROBE_ITERATION_COUNT = 6


def _count_iterations(phases: Sequence[Phase]) -> int:
    return sum(phase.count_iterations(phase.step_count) for phase in phases)


class TrainingLoop:
    """Runs the phases of one job in order. Without a `checkpoint`, it saves and restores nothing."""

    def __init__(self, progress: ProgressReporter, checkpoint: Checkpoint | None = None) -> None:
        self._progress = progress
        self._checkpoint = checkpoint
        self._saved_phases: list[Phase] = []  # the resumable phases that have started
        self._start_time = time.monotonic()
        self._next_save_time = self._start_time + SAVE_INTERVAL_SECONDS

    def run_stage(
        self,
        title: str,
        phases: Sequence[Phase],
        *,
        render_preview: Callable[[], Tensor] | None = None,
        seconds: float | None = None,
        seconds_after: float = 0,
        duration_advice: str = "",
    ) -> None:
        """Run `phases` under one progress bar, skipping the steps that the checkpoint has completed.

        Args:
            title: The text of the progress bar.
            phases: The phases, in order.
            render_preview: Returns a preview image [H, W, 3], for phases that yield none.
            seconds: The expected duration of all of `phases`, as from `estimate_seconds`.
            seconds_after: The expected duration of the work that follows this stage.
            duration_advice: A sentence to append to the notice that a long stage gets.

        Raises:
            CheckpointMismatchError: The checkpoint was saved by other phases, or by phases of other shapes.
        """
        self._progress.start_stage(title, _count_iterations(phases), seconds=seconds, seconds_after=seconds_after)
        skipped_iteration_count = 0
        for phase in phases:
            phase.prepare()
            first_step = self._restore_phase(phase)
            skipped_iteration_count += phase.count_iterations(first_step)
            if first_step == phase.step_count:
                continue
            self._progress.skip(skipped_iteration_count)
            skipped_iteration_count = 0
            self._progress.announce_duration(duration_advice)
            logger.info("Running phase %r from step %d of %d.", phase.name, first_step, phase.step_count)
            for index in range(first_step, phase.step_count):
                for image in phase.step(index):
                    self._report_iteration(phase, image, render_preview, duration_advice)
                self._save_if_due(phase, index + 1)
        self._progress.skip(skipped_iteration_count)

    def check_cancelled(self) -> None:
        """Raise `Cancelled` if the job was cancelled. A step that takes long calls this while it runs."""
        self._progress.check_cancelled()

    def estimate_seconds(self, create_phases: Callable[[], Sequence[Phase]]) -> float:
        """Time the first iterations of new phases, which are then discarded, and extrapolate to all of them.

        The phases count at least `MIN_PROBED_ITERATION_COUNT` iterations.
        """
        self._progress.start_stage("Timing a few steps")
        phases = create_phases()
        total = _count_iterations(phases)
        timed_count = min(math.ceil(_PROBE_FRACTION * total), _MAX_PROBE_ITERATION_COUNT)
        iterations = itertools.chain.from_iterable(phase.iterate() for phase in phases)
        end_times = []
        for _ in itertools.islice(iterations, 1 + timed_count):  # The first one warms caches, and is not timed.
            self._progress.check_cancelled()
            end_times.append(time.monotonic())
        return total * (end_times[-1] - end_times[0]) / timed_count

    def run_nested(self, phase: Phase) -> None:
        """Run `phase` within one step of the caller's stage: it can be cancelled, but is neither counted nor saved."""
        for _ in phase.iterate():
            self._progress.check_cancelled()

    def _report_iteration(
        self, phase: Phase, image: Tensor | None, render_preview: Callable[[], Tensor] | None, duration_advice: str
    ) -> None:
        if phase.count_iterations(phase.step_count) == 0:
            self._progress.check_cancelled()
            return
        self._progress.advance()
        if phase.is_resumable:  # The other phases have iterations of unequal cost, which give no useful estimate.
            self._progress.announce_duration(duration_advice)
        if image is not None:
            self._progress.update_preview(lambda: image)
        elif render_preview is not None:
            self._progress.update_preview(render_preview)

    def _collect_state(self) -> StateDict:
        state: StateDict = {}
        for phase in self._saved_phases:
            state |= phase.state_dict()
        return state

    def _restore_phase(self, phase: Phase) -> int:
        """Add `phase` to the checkpoint, load its saved state if there is any, and return its first step to run."""
        if self._checkpoint is None or not phase.is_resumable:
            return 0
        self._saved_phases.append(phase)
        snapshot = self._checkpoint.pending_snapshot
        if snapshot is None:
            return 0
        phase_names = [saved_phase.name for saved_phase in self._saved_phases]
        if phase_names != snapshot.phase_names[: len(phase_names)]:
            raise CheckpointMismatchError(f"The saved phases are {snapshot.phase_names}, not {phase_names}.")
        is_current_phase = phase_names == snapshot.phase_names
        try:
            if is_current_phase:
                check_keys(snapshot.state, self._collect_state())
            phase.load_state_dict({key: snapshot.state[key] for key in phase.state_dict()})
        except (LookupError, TypeError, ValueError) as error:
            raise CheckpointMismatchError(f"The saved state does not fit phase {phase.name!r}: {error!r}") from error
        if not is_current_phase:
            return phase.step_count
        first_step = snapshot.completed_step_count
        if not 0 <= first_step <= phase.step_count:
            raise CheckpointMismatchError(f"Phase {phase.name!r} has {phase.step_count} steps, not {first_step}.")
        self._checkpoint.pending_snapshot = None
        self._progress.add_notice("The job resumes from its checkpoint.")
        return first_step

    def _save_if_due(self, phase: Phase, completed_step_count: int) -> None:
        if self._checkpoint is None or not phase.is_resumable:
            return
        due_time = self._next_save_time
        if completed_step_count == phase.step_count:
            # The last step of a long job is always saved, in case writing the result finds the disk full.
            due_time = self._start_time + SAVE_INTERVAL_SECONDS
        save_start_time = time.monotonic()
        if save_start_time < due_time:
            return
        phase_names = [saved_phase.name for saved_phase in self._saved_phases]
        self._checkpoint.save(Snapshot(phase_names, completed_step_count, self._collect_state()))
        save_seconds = time.monotonic() - save_start_time
        self._next_save_time = time.monotonic() + max(SAVE_INTERVAL_SECONDS, save_seconds / MAX_SAVE_TIME_FRACTION)
