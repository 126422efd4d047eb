from helpers import write_file, write_image
from mmtiny.config.loader import load_config
from mmtiny.data.splits.splitter import write_splits
from mmtiny.metrics.protocols import DEFAULT_PROTOCOL
from mmtiny.studies.datasets import FoldData


def test_stored_split_is_used_only_if_every_run_has_one(tmp_path):
    for index in range(12):
        write_image(tmp_path / f"data/{index}.png", (16, 16))
        write_file(tmp_path / f"data/{index}.txt", "0 0.5 0.5 0.5 0.5")
    cfg = load_config("speck", overrides={"dataset.root": str(tmp_path / "data")})
    seeded_splits = FoldData.from_config(cfg, DEFAULT_PROTOCOL).dataset.splits
    stored_path = tmp_path / "splits.json"
    write_splits(stored_path, [seeded_splits | {"val": seeded_splits["test"], "test": seeded_splits["val"]}])
    for paths, expected_split in (([stored_path], "val"), ([stored_path, tmp_path / "missing.json"], "test")):
        actual = FoldData.from_config(cfg, DEFAULT_PROTOCOL, paths).dataset.splits["test"]
        assert [image.name for image in actual] == [image.name for image in seeded_splits[expected_split]]
