"""Perceptual hashes, groups inferred from paths, and data leakage between splits."""

import io
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mmtiny
from helpers import build_coco_dict, load_dataset, write_dicom, write_file
from mmtiny.data.dataset import Dataset
from mmtiny.data.splits.grouping import compute_file_hashes, compute_group_indices, compute_group_keys
from mmtiny.data.splits.leakage import TrainingHashes, audit_training_data, report_model_leaks
from mmtiny.data.splits.near_duplicates import cluster_hashes, find_nearest_hashes
from mmtiny.data.splits.perceptual_hash import compute_perceptual_hashes, hash_pixels
from mmtiny.errors import UserError
from mmtiny.evaluation.leakage import compute_leakage_metrics
from mmtiny.evaluation.tables import describe_leakage
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import Instances


@dataclass
class ModelHashes:
    train_hashes: list[str]
    perceptual_hashes: list[str]
    inherited_hashes: list[str] = field(default_factory=list)


def make_texture(seed, size=128):
    low_resolution = np.random.default_rng(seed).integers(30, 200, (24, 24), np.uint8)
    return np.array(Image.fromarray(low_resolution).resize((size, size), Image.Resampling.BICUBIC))


def write_dataset(root, seeds_by_name):
    for name, seed in seeds_by_name.items():
        write_file((root / name).with_suffix(".txt"), "0 0.5 0.5 0.5 0.5")
        Image.fromarray(make_texture(seed)).save(root / name)
    return root


def cluster_pixels(*arrays):
    return cluster_hashes([hash_pixels(np.atleast_3d(pixels)) for pixels in arrays])


def encode_bits(bits):
    return [row.tobytes().hex() for row in np.packbits(bits, axis=1)]


def compress_as_jpeg(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=40)
    return np.array(Image.open(buffer))


@pytest.mark.parametrize(
    "transform",
    [
        compress_as_jpeg,
        np.fliplr,
        np.flipud,
        np.rot90,
        lambda pixels: np.dstack([pixels] * 3),
        lambda pixels: np.ma.masked_less(np.where(np.arange(128) < 2, -1e30, pixels), 0),
        lambda pixels: pixels.astype(np.uint16) * 200 + 900,
        lambda pixels: pixels + np.random.default_rng(0).normal(0, 8, pixels.shape),
        lambda pixels: np.array(Image.fromarray(pixels).resize((300, 90))),
    ],
)
def test_transformed_copy_is_near_duplicate(transform):
    original, copy, unrelated = cluster_pixels(make_texture(0), transform(make_texture(0)), make_texture(1))
    assert original == copy != unrelated


def test_shared_border_does_not_merge_low_contrast_images():
    rows, columns = np.mgrid[:128, :128]
    is_exposed = np.hypot(rows - 60, columns - 70) < 58
    images = [np.where(is_exposed, 180 + make_texture(seed) // 16, 0) for seed in range(30)]
    assert len(set(cluster_pixels(*images))) == 30


@pytest.mark.parametrize(
    "pixels", [np.zeros((40, 40)), np.full((40, 40), np.nan), np.tile(np.arange(90), (50, 1))]
)
def test_image_without_structure_has_no_hash(pixels):
    assert hash_pixels(pixels[..., None]) is None
    assert cluster_pixels(pixels, pixels) == [0, 1]


def test_image_with_transparent_border_is_hashed(tmp_path):
    pixels = np.dstack([make_texture(0)] * 3 + [np.pad(np.full((124, 124), 255, np.uint8), 2)])
    Image.fromarray(pixels).save(tmp_path / "a.png")
    Image.fromarray(pixels[..., :3]).save(tmp_path / "b.png")
    images = [ImageRecord(path.name, path=path) for path in tmp_path.iterdir()]
    assert cluster_hashes(compute_perceptual_hashes(images)) == [0, 0]


def test_search_finds_pairs_up_to_max_distance():
    rng = np.random.default_rng(0)
    references = rng.integers(0, 2, (3000, 256), np.uint8)
    queries = references[:60].copy()
    for distance, row in enumerate(queries):
        row[rng.choice(256, distance, replace=False)] ^= 1
    nearest = find_nearest_hashes([*encode_bits(queries), None], [None, *encode_bits(references)])
    assert nearest == {index: (index + 1, index) for index in range(41)}


def test_chain_of_near_duplicates_is_one_cluster():
    rng = np.random.default_rng(0)
    bit_flips = rng.random((200, 256)) < 0.05
    bit_flips[[0, 100]] = rng.random((2, 256)) < 0.5
    clusters = cluster_hashes(encode_bits(np.bitwise_xor.accumulate(bit_flips)))
    assert clusters == [clusters[0]] * 100 + [1 - clusters[0]] * 100


@pytest.mark.parametrize(
    ("pattern", "group_count"),
    [
        ("patient{group}/series{series}/frame{frame}.png", 3),
        ("site{series}/sub-0{group}_{frame}.png", 3),
        ("video{group}/{series}{frame}.png", 3),
        ("{word}/{series}{frame}.png", 3),
        ("{word}/run{series}/{word}{frame}.png", 5),
        ("{word}.mp4_{series}{frame}_1920x1080.png", 3),
        ("{word}_frame_{series}{frame}.png", 3),
        ("14_00{group}_{series}_000{frame}_bmp.rf.{index:x}.jpg", 4),
        ("cad_p{group}_v{series}_{frame}.png", 6),
        ("1_{group}0_{group}_{index:05d}.png", 6),
    ],
)
def test_groups_are_inferred_from_paths(pattern, group_count):
    words = ["harbor", "bridge", "quarry", "meadow", "forest", "desert"]
    fields = [
        (group, series, frame) for group in range(group_count) for series in range(3) for frame in range(3)
    ]
    images = [
        ImageRecord(pattern.format(group=group, word=words[group], series=series, frame=frame, index=index))
        for index, (group, series, frame) in enumerate(fields)
    ]
    group_indices = compute_group_indices(images, None).reshape(group_count, 9)
    assert (group_indices == group_indices[:, :1]).all()
    assert len(set(group_indices[:, 0])) == group_count


@pytest.mark.parametrize(
    "pattern",
    ["{index:08d}_co.png", "batch{group}/{word}.png", "camera{camera}/{index}.png", "IMG_{index}.jpg"],
)
def test_no_groups_are_inferred_from_unrelated_paths(pattern):
    images = [
        ImageRecord(pattern.format(index=index, group=index % 6, camera=index % 2, word="x" * (index + 1)))
        for index in range(36)
    ]
    assert len(set(compute_group_indices(images, None))) == 36


def test_group_table_is_normalized_and_merged_with_patients(tmp_path):
    table = write_file(
        tmp_path / "groups.csv", "image,group\na.png,Site One\nb.png,site\u00a0 one\u200b\nc.png,x\nd.png,y\n"
    )
    images = [
        ImageRecord(f"{stem}.png", dicom_id_hashes={"patient": patient})
        for stem, patient in zip("abcd", "1223", strict=True)
    ]
    assert compute_group_keys(images, str(table)) == ["site one"] * 3 + ["y"]


def test_split_keeps_near_duplicates_together(tmp_path):
    names = {f"{index}.{suffix}": index // 2 for index, suffix in enumerate(["png", "jpg"] * 10)}
    (fold,) = mmtiny.split_data(write_dataset(tmp_path / "data", names), tmp_path / "splits.json")
    assert sum(len({names[name] for name in split}) for split in fold.values()) == 10


def test_single_video_is_split_only_with_group_by_image(tmp_path):
    root = write_dataset(tmp_path / "data", {f"a.mp4_{index}.png": index for index in range(8)})
    with pytest.raises(UserError, match="1 independent group"):
        mmtiny.split_data(root, tmp_path / "splits.json")
    assert len(mmtiny.split_data(root, tmp_path / "splits.json", group_by="image")[0]) == 3


def test_sequence_numbers_that_restart_in_each_split_are_not_leakage(tmp_path):
    names = [f"{split}/seq1/{frame}.png" for split in ("train", "val") for frame in range(3)]
    root = write_dataset(tmp_path, {name: seed for seed, name in enumerate(names)})
    assert not [warning for warning in mmtiny.check_data(root)["warnings"] if "leak" in warning]


@pytest.fixture
def leaky_dataset(tmp_path):
    train = {"train/a.png": 0, "train/b.png": 1, "train/video1_0.png": 2}
    val = {"val/c.png": 0, "val/d.jpg": 1, "val/video1_1.png": 3, "val/e.png": 4}
    return load_dataset(write_dataset(tmp_path, train | val))


def test_audit_removes_identical_files_and_records_other_leaks(leaky_dataset):
    dataset, train_hashes, perceptual_hashes = audit_training_data(leaky_dataset, None, is_resumed=False)
    assert [image.name for image in dataset.get_split("train")] == ["train/b.png", "train/video1_0.png"]
    assert len(dataset.get_split("val")) == 4
    assert len(train_hashes) == len(perceptual_hashes) == 2
    assert dataset.leaks["val"] == {"near-duplicate": {"val/d.jpg"}, "video": {"val/video1_1.png"}}


def test_resumed_run_keeps_its_training_images(leaky_dataset):
    model = ModelHashes(sorted(compute_file_hashes(leaky_dataset.get_split("train"))), [])
    dataset, train_hashes, _ = audit_training_data(leaky_dataset, model, is_resumed=True)
    assert train_hashes == model.train_hashes
    assert dataset.leaks["val"]["identical"] == {"val/c.png"}


def test_fine_tuning_inherits_hashes_and_their_leaks(leaky_dataset):
    images = [image for image in leaky_dataset if image.name == "val/e.png"]
    model = ModelHashes(compute_file_hashes(images), compute_perceptual_hashes(images))
    dataset, _, perceptual_hashes = audit_training_data(leaky_dataset, model, is_resumed=False)
    assert dataset.leaks["val"]["identical"] == {"val/e.png"}
    assert set(model.perceptual_hashes) < set(perceptual_hashes)


def test_audit_rejects_val_identical_to_train(tmp_path):
    dataset = load_dataset(write_dataset(tmp_path, {"train/a.png": 0, "val/a.png": 0}))
    with pytest.raises(UserError, match="All 1 train images"):
        audit_training_data(dataset, None, is_resumed=False)


def test_model_leakage_uses_checkpoint_hashes_instead_of_train_split(leaky_dataset):
    images = [image for image in leaky_dataset.get_split("train") if image.name != "train/a.png"]
    hashes = TrainingHashes(set(compute_file_hashes(images)), compute_perceptual_hashes(images))
    assert report_model_leaks(leaky_dataset, "val", hashes) == ["val/d.jpg"]
    assert leaky_dataset.leaks["val"] == {"near-duplicate": {"val/d.jpg"}, "video": {"val/video1_1.png"}}
    assert report_model_leaks(leaky_dataset, "val", TrainingHashes({"0" * 16})) == []
    assert leaky_dataset.leaks["val"] == {}


def test_other_frames_of_training_file_count_as_trained_on(tmp_path):
    write_dicom(tmp_path / "run.dcm", np.stack([make_texture(seed, 100)[:80] for seed in range(2)]))
    write_file(tmp_path / "labels.json", build_coco_dict({"run.dcm#1": [(1, 1, 2, 3, 4)]}))
    dataset = load_dataset(tmp_path)
    (image,) = dataset
    hashes = TrainingHashes(set(compute_file_hashes([replace(image, frame=0)])))
    assert report_model_leaks(dataset, "all", hashes) == [image.name]


def test_leakage_metrics_exclude_leaked_images():
    boxes = np.array([[0.0, 0, 10, 10]])
    labels = np.zeros(1, int)
    images = [ImageRecord(name, Instances(boxes, labels, np.zeros(1, np.int8))) for name in "abcd"]
    dataset = Dataset(Path(), None, "", ["car"], {"val": images})
    dataset.leaks["val"] = {"near-duplicate": {"a", "unscored"}, "patient": {"a", "b"}}
    true_positive = Instances.from_detections(boxes, labels, np.ones(1))
    no_detections = true_positive[np.zeros(1, bool)]
    metrics = compute_leakage_metrics(
        dataset, "val", images, [true_positive, true_positive, true_positive, no_detections], False
    )
    leakage = metrics["leakage"]
    assert leakage["images"] == 2
    assert leakage["evidence"] == {"near-duplicate": 1, "patient": 2}
    # Precision is 1 up to recall 1/2 or 2/3, which is 51 or 67 of the 101 recall thresholds.
    assert leakage["rest"] == pytest.approx({"images": 2, "boxes": 2, "mAP50": 51 / 101, "mAP": 51 / 101})
    assert leakage["without_duplicates"]["mAP50"] == pytest.approx(67 / 101)
    assert "On the other 2 images, mAP50 is 0.505" in describe_leakage(metrics | {"images": 4})[0]
    assert compute_leakage_metrics(dataset, "val", images[2:], [true_positive, no_detections], False) == {}
    assert (
        compute_leakage_metrics(dataset, "val", images[:2], [true_positive] * 2, False)["leakage"]["rest"]
        is None
    )
