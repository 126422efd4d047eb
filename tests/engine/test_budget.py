"""Step and time budgets, and the learning rate schedule."""

import time

import pytest

from mmtiny.engine.budget import Budget
from mmtiny.engine.hooks import compute_lr_factor


@pytest.fixture
def fake_clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def simulate_training(budget, fake_clock, validation_seconds, stop_progress=1.0):
    """Steps that become four times slower near the end. Returns the progress at each validation."""
    validation_progress = []
    while budget.progress < stop_progress:
        previous_progress = budget.progress
        seconds = 1.0 if budget.progress > 0.8 else 0.25
        fake_clock[0] += seconds
        budget.advance(seconds)
        assert budget.progress > previous_progress
        if budget.progress == 1 or budget.is_validation_due():
            fake_clock[0] += validation_seconds
            budget.record_validation(validation_seconds)
            validation_progress.append(budget.progress)
    return validation_progress


@pytest.mark.parametrize(("validation_seconds", "validation_count"), [(1, 10), (28, 3), (100, 1)])
def test_time_budget_is_used_but_not_exceeded(fake_clock, validation_seconds, validation_count):
    budget = Budget(100, 900, 10, start_time=-20)
    budget.validation_seconds = validation_seconds
    validation_progress = simulate_training(budget, fake_clock, validation_seconds)
    assert validation_progress == pytest.approx(
        [(index + 1) / validation_count for index in range(validation_count)], abs=0.01
    )
    assert 865 < budget.elapsed <= 900


def test_elapsed_time_is_carried_over_on_resume(fake_clock):
    original = Budget(100, 600, 10, start_time=0)
    simulate_training(original, fake_clock, 1, stop_progress=0.5)
    state = original.state_dict()
    fake_clock[0] += 5000
    resumed = Budget(100, 600, 10, start_time=fake_clock[0])
    extended = Budget(100, 1200, 10, start_time=fake_clock[0])
    resumed.load_state_dict(state)
    extended.load_state_dict(state)
    assert (resumed.progress, extended.progress) == (original.progress, pytest.approx(0.25, abs=0.01))
    simulate_training(resumed, fake_clock, 1)
    assert fake_clock[0] - 5000 == pytest.approx(597, abs=3)


def test_step_budget_validates_at_interval_and_end(fake_clock):
    assert simulate_training(Budget(10, None, 4, start_time=0), fake_clock, 1) == [0.4, 0.8, 1.0]


@pytest.mark.parametrize(("progress", "factor"), [(0, 0), (0.025, 0.5), (0.4, 1), (0.7, 0.55), (1, 0.1)])
def test_lr_factor_matches_hand_computed_values(progress, factor):
    assert compute_lr_factor(progress, warmup=0.05, decay_from=0.4, final_ratio=0.1) == pytest.approx(factor)
