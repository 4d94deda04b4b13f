"""The estimate of a stage's duration, on a simulated clock."""

from types import SimpleNamespace

import pytest

from splatward.engine.loop import TrainingLoop
from splatward.engine.phase import Phase
from splatward.engine.progress import ProgressReporter

STEP_SECONDS = 3
WARM_UP_SECONDS = 50


class TimedPhase(Phase):
    name = "timed"
    step_count = 200

    def __init__(self, clock):
        self._clock = clock

    def step(self, index):
        self._clock.seconds += STEP_SECONDS if index else WARM_UP_SECONDS
        yield None


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    for module in ("loop", "progress"):
        monkeypatch.setattr(f"splatward.engine.{module}.time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


@pytest.fixture
def statuses():
    return []


@pytest.fixture
def progress(clock, statuses):
    return ProgressReporter(statuses.append, lambda image: b"")


def test_probe_extrapolates_a_few_steps_without_the_warm_up(clock, progress):
    assert TrainingLoop(progress).estimate_seconds(lambda: [TimedPhase(clock)]) == 200 * STEP_SECONDS
    assert clock.seconds == WARM_UP_SECONDS + 4 * STEP_SECONDS


@pytest.mark.parametrize(("seconds", "expected_step"), [(600, 0), (None, 6)])
def test_long_stage_is_announced_once_as_soon_as_it_has_an_estimate(seconds, expected_step, clock, progress, statuses):
    TrainingLoop(progress).run_stage("Training", [TimedPhase(clock)], seconds=seconds)
    assert next(status.done for status in statuses if status.notices) == expected_step
    assert statuses[-1].notices == ["Training will take about 10 minutes on this machine."]


def test_wrong_expectation_converges_to_the_measured_time(clock, progress, statuses):
    TrainingLoop(progress).run_stage("Training", [TimedPhase(clock)], seconds=1200, seconds_after=30)
    seconds_left = {status.done: status.seconds_left for status in statuses}
    assert seconds_left[0] == 1230
    assert seconds_left[100] == pytest.approx(100 * STEP_SECONDS + 30, rel=0.05)


def test_resumed_stage_expects_only_its_remaining_steps(progress):
    progress.start_stage("Training", 200, seconds=600)
    progress.skip(150)
    assert progress.status.seconds_left == 150
