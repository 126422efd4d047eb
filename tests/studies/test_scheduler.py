import pytest

from mmtiny.errors import UserError
from mmtiny.studies.budget import Budget
from mmtiny.studies.scheduler import plan_worker_environments, select_array_task_runs

STEP_BUDGET = Budget(steps=1)
ARRAY_ENVIRONMENT = {"SLURM_ARRAY_TASK_MIN": "1", "SLURM_ARRAY_TASK_STEP": "2", "SLURM_ARRAY_TASK_COUNT": "3"}


@pytest.mark.parametrize(
    ("jobs", "environment", "expected_devices"),
    [(None, {"CUDA_VISIBLE_DEVICES": "3,5"}, ["3", "5"]), (3, {}, ["0", "1", "0"])],
)
def test_workers_are_assigned_to_gpus_round_robin(jobs, environment, expected_devices):
    environments = plan_worker_environments(jobs, 2, environment, STEP_BUDGET)
    assert [variables["CUDA_VISIBLE_DEVICES"] for variables in environments] == expected_devices


def test_cpu_defaults_to_one_worker():
    assert plan_worker_environments(None, 0, {}, STEP_BUDGET) == [{}]


def test_time_budget_rejects_more_jobs_than_gpus():
    with pytest.raises(UserError, match="unequal compute"):
        plan_worker_environments(3, 2, {}, Budget(time="1m"))


def test_array_task_selects_its_shard():
    assert list(select_array_task_runs(range(8), ARRAY_ENVIRONMENT | {"SLURM_ARRAY_TASK_ID": "3"})) == [
        1,
        4,
        7,
    ]


def test_task_id_outside_array_range_is_rejected():
    with pytest.raises(UserError, match="Use a range"):
        select_array_task_runs(range(8), ARRAY_ENVIRONMENT | {"SLURM_ARRAY_TASK_ID": "9"})
