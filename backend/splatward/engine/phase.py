"""The interface between an algorithm and the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

StateDict = dict[str, Any]
# A phase yields once after each iteration: an image [H, W, 3] that may be shown as a preview, or None.
Iterations = Iterator[Tensor | None]


class Phase(ABC):
    """One loop of an algorithm. A checkpoint can be saved after a step, and a job can be cancelled after an iteration.

    A resumed job constructs its phases again from the same seed, so `state_dict` holds only what the steps change.
    """

    name: str  # identifies the phase in stored checkpoints, so it must not change
    step_count: int
    is_resumable = True

    def count_iterations(self, step_count: int) -> int:
        """Return the number of iterations that the first `step_count` steps add to the progress bar."""
        return step_count

    def prepare(self) -> None:  # noqa: B027 - overriding it is optional
        """Run once before the first step, even if a checkpoint has completed every step."""

    @abstractmethod
    def step(self, index: int) -> Iterations:
        """Run step `index`, and yield after each of its iterations."""

    def state_dict(self) -> StateDict:
        """Return the state that the steps change. The keys are stored, and each has one meaning within a job."""
        return {}

    def load_state_dict(self, state: StateDict) -> None:  # noqa: B027 - a phase may have no state
        """Restore a `state_dict` whose tensors are on the CPU. Raise ValueError if it does not fit this phase."""

    def iterate(self) -> Iterations:
        """Run every step in order, and yield after each iteration."""
        self.prepare()
        for index in range(self.step_count):
            yield from self.step(index)


class SingleStepPhase(Phase):
    """A phase that is left out of checkpoints, so a resumed job runs it again from the start."""

    step_count = 1
    is_resumable = False
    iteration_count: int  # an upper bound, since a phase may end early

    def count_iterations(self, step_count: int) -> int:
        return step_count * self.iteration_count


def run_phases(phases: Iterable[Phase]) -> None:
    """Run `phases` to completion, without progress reports or checkpoints."""
    for phase in phases:
        for _ in phase.iterate():
            pass
