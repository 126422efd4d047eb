import shutil

import pytest

import mmtiny
from helpers import REPOSITORY_ROOT

EQUAL_TIME_OPTIONS = {
    "models": ["speck", "gfl", "fcos", "retinanet", "efficientdet_d0", "faster_rcnn"],
    "baseline": "speck",
}


@pytest.mark.parametrize(
    ("study", "records", "page", "cfg_options"),
    [
        ("aid_yolo_vedai_short", "aid_yolo_vedai_short", "projects/aid_yolo/README.md", None),
        ("as_yolo_arcade_head", "as_yolo_head", "projects/as_yolo/README.md", None),
        ("equal_time_hit_uav", "equal_time", "docs/results.md", EQUAL_TIME_OPTIONS),
    ],
)
def test_records_give_the_published_figures(study, records, page, cfg_options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(REPOSITORY_ROOT / "benchmarks/studies" / records, "records")
    summary = mmtiny.compare(study, "records", cfg_options=cfg_options)
    (section,) = summary["sections"]
    text = (REPOSITORY_ROOT / page).read_text("utf-8")
    assert {row["missing"] for row in summary["results"]} == {0}
    for _, _, score, difference, *_ in section["tables"]["Accuracy"][1:]:
        assert score in text
        assert difference in text or study == "equal_time_hit_uav"
