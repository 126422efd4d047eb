"""Loading record.json, including version 1, which identifies the protocol and the budget by text."""

import json

import pytest

from helpers import REPOSITORY_ROOT, write_file
from mmtiny.errors import UserError
from mmtiny.metrics.protocols import DEFAULT_PROTOCOL, PROTOCOLS
from mmtiny.studies.budget import Budget, Machine, RunBudget
from mmtiny.studies.run_result import RECORD_FILE, load_run_result

RELEASED_RUN = REPOSITORY_ROOT / "tests/fixtures/release_0f71d22/study/runs/scenes/tiny_speck/seed_0"
RELEASED_RECORD = json.loads((RELEASED_RUN / RECORD_FILE).read_text())


def write_version_1_record(directory, **terms):
    write_file(directory / RECORD_FILE, RELEASED_RECORD | {"terms": RELEASED_RECORD["terms"] | terms})


@pytest.mark.parametrize(
    ("title", "expected_name"),
    [
        ("COCO AP over all detections", "default"),
        ("strict COCO AP, as pycocotools", "coco"),
        ("VOC07 11-point AP, as DOTA, with rotated IoU", "voc07"),
        ("Ultralytics 8.1 AP", "ultralytics"),
    ],
)
def test_version_1_title_matches_exactly_one_protocol(tmp_path, title, expected_name):
    write_version_1_record(tmp_path, convention=title)
    assert [name for name, protocol in PROTOCOLS.items() if load_run_result(tmp_path, protocol)] == [
        expected_name
    ]


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({"budget": "100 epochs"}, RunBudget(epochs=100)),
        ({"budget": "1200 steps of 16 samples"}, RunBudget(steps=1200, batch_size=16)),
        ({"budget": "600 s on 1 CPU thread(s)"}, RunBudget(seconds=600, machine=Machine(cpu_threads=1))),
        (
            {"budget": "1.5 s on NVIDIA H100", "processor": "Xeon"},
            RunBudget(seconds=1.5, machine=Machine("Xeon", gpu="NVIDIA H100")),
        ),
    ],
)
def test_version_1_budget_is_parsed_into_numbers(tmp_path, terms, expected):
    write_version_1_record(tmp_path, **terms)
    actual = load_run_result(tmp_path, DEFAULT_PROTOCOL).budget
    assert actual == expected
    assert str(actual) == terms["budget"]


@pytest.mark.parametrize("terms", [{"convention": "unknown"}, {"budget": "unknown"}])
def test_unknown_version_1_text_is_rejected(tmp_path, terms):
    write_version_1_record(tmp_path, **terms)
    with pytest.raises(UserError, match="not a valid study record"):
        load_run_result(tmp_path, DEFAULT_PROTOCOL)


def test_newer_record_version_is_rejected(tmp_path):
    write_file(tmp_path / RECORD_FILE, {"version": 3})
    with pytest.raises(UserError, match="version 3"):
        load_run_result(tmp_path, DEFAULT_PROTOCOL)


def test_equal_durations_give_equal_budgets():
    assert Budget(time="1.1h").normalize() == Budget(time="66m").normalize()
