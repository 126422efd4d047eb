"""The training pipeline: image cache, warps, augmentations and collation."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from helpers import build_instances, needs_cuda, write_geotiff
from mmtiny.data.pipeline.collate import collate_samples
from mmtiny.data.pipeline.cpu_warp import warp_on_cpu
from mmtiny.data.pipeline.gpu_warp import GpuWarper
from mmtiny.data.pipeline.image_cache import ImageCache
from mmtiny.data.pipeline.training_dataset import TrainingDataset
from mmtiny.data.pipeline.transforms import ColourJitter
from mmtiny.data.pipeline.warp_plan import ScaleFlip, WarpPlan
from mmtiny.io.preprocessing import PAD_VALUE, PreprocessConfig
from mmtiny.registry import register_models
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import IgnoreType

register_models()
BOXES = [[20, 30, 50, 46], [120, 60, 140, 100]]


def build_box_image_cache(tmp_path, band_count=3, input_size=None, instances=None, memory_bytes=1e9):
    """Cache two black images with a white rectangle in each of `BOXES`."""
    pixels = np.zeros((120, 200, band_count), np.uint8)
    for left, top, right, bottom in BOXES:
        pixels[top:bottom, left:right] = 255
    path = write_geotiff(tmp_path / "a.tif", pixels, photometric="minisblack")
    instances = instances or build_instances(BOXES, [0, 1])
    image = ImageRecord("a", instances, path, size_wh=(200, 120), band_count=band_count)
    return ImageCache(
        [image, image], PreprocessConfig(max(band_count, 3), input_size), memory_bytes, tmp_path
    )


def build_image_cache(tmp_path, pixel_arrays):
    images = [
        ImageRecord(
            str(index),
            build_instances(BOXES),
            write_geotiff(tmp_path / f"{index}.tif", pixels, photometric="minisblack"),
            size_wh=pixels.shape[1::-1],
            band_count=pixels.shape[2],
        )
        for index, pixels in enumerate(pixel_arrays)
    ]
    return ImageCache(images, PreprocessConfig(max(image.band_count for image in images)), 1e9, tmp_path)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("band_counts", [(1, 1), (3, 1), (6, 6)])
@pytest.mark.parametrize("transform_type", ["ObjectCrop", "Mosaic"])
def test_gpu_warp_matches_cpu_warp(tmp_path, transform_type, band_counts, device):
    rng = np.random.default_rng(0)
    shapes = [(120, 200, band_counts[0]), (101, 143, band_counts[1])]
    cache = build_image_cache(tmp_path, [rng.integers(60, 160, shape, np.uint8) for shape in shapes])
    pipeline = [{"type": transform_type, "size": 128, "overhead": True}, {"type": "ColourJitter"}]
    dataset = TrainingDataset(cache, pipeline, seed=0)
    keys = [(index, index % 2) for index in range(16)]
    expected = collate_samples([dataset[key] for key in keys]).to_model_inputs()
    dataset.warp_on_cpu = False
    actual = collate_samples([dataset[key] for key in keys]).to_model_inputs(
        GpuWarper(cache, torch.device(device))
    )
    # OpenCV rounds both before and after the color matrix, and some versions round coordinates to 1/32 px.
    difference = (actual["inputs"].cpu().float() - expected["inputs"]).abs()
    assert difference.max() <= 6
    assert difference.mean() < 0.6
    for actual_sample, expected_sample in zip(actual["data_samples"], expected["data_samples"], strict=True):
        assert actual_sample.gt_instances.bboxes.equal(expected_sample.gt_instances.bboxes)


@pytest.mark.parametrize(
    ("deltas", "expected"),
    [((1 / 3, 0, 0), [30, 150, 60]), ((0, -1, 0), [80, 80, 80]), ((0, 0, 1), [255, 120, 60])],
)
def test_color_jitter_matches_hand_computed_values(deltas, expected):
    """A hue rotation of 120 degrees permutes the channels cyclically."""
    sample = {
        "img": np.array([[[150, 60, 30]]], np.uint8),
        "rng": SimpleNamespace(uniform=lambda *_: np.array(deltas)),
        "dataset": SimpleNamespace(channels=3),
    }
    assert ColourJitter(1, 1, 1)(sample)["img"].ravel().tolist() == expected


@pytest.mark.parametrize("band_count", [1, 3, 6])
@pytest.mark.parametrize(
    ("transform", "input_size"),
    [
        ({"type": "ObjectCrop", "size": 96, "overhead": True}, None),
        ({"type": "Mosaic", "size": 160, "disable_at_progress": 0.5}, 160),
    ],
)
def test_augmented_boxes_stay_aligned_with_pixels(tmp_path, transform, input_size, band_count):
    dataset = TrainingDataset(build_box_image_cache(tmp_path, band_count, input_size), [transform], seed=0)
    box_count = 0
    for index in range(40):
        sample = dataset[index, index / 40]
        assert sample["img"].shape == (transform["size"], transform["size"], max(band_count, 3))
        foreground_mask = sample["img"][..., -1] > 200
        for left, top, right, bottom in sample["gt_bboxes"].round().astype(int):
            assert foreground_mask[top + 1 : max(bottom - 1, 0), left + 1 : max(right - 1, 0)].all()
            foreground_mask[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = False
            box_count += 1
        assert not foreground_mask.any()
    assert box_count > 30


def test_flip_of_wide_image_is_pixel_exact(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(10, 40_000, 1), dtype=np.uint8)
    boxes = [[39_990, 2, 39_995, 6], [39_975, 0, 39_985, 4], [0, 0, 5, 5], [39_996, 0, 39_999, 3]]
    instances = build_instances(boxes, ignore_types=[0, 0, 0, IgnoreType.DIFFICULT])
    plan = WarpPlan(16, min_visible_fraction=0.4)
    plan.add_image(0, (40_000, 10), instances, ScaleFlip(-1, 1), source_xy=(40_000, 0), target_xy=(0, 3))
    sample = plan.to_sample()
    sample["img"] = warp_on_cpu(sample["warps"], (16, 16), build_image_cache(tmp_path, [pixels]))
    np.testing.assert_array_equal(sample["img"][3:13], pixels[:, :-17:-1])
    assert (sample["img"][:3] == PAD_VALUE).all()
    assert sample["gt_bboxes"].tolist() == [[5, 5, 10, 9], [15, 3, 16, 7], [1, 3, 4, 6]]
    assert sample["gt_ignore_flags"].tolist() == [False, True, True]
    (data_sample,) = collate_samples([sample]).to_model_inputs()["data_samples"]
    assert len(data_sample.gt_instances) == 1
    assert len(data_sample.ignored_instances) == 2


@pytest.mark.parametrize(("power", "expected_fraction"), [(0, 1 / 10), (0.5, 1 / 4), (1, 1 / 2)])
def test_class_balance_power_sets_rare_class_frequency(tmp_path, power, expected_fraction):
    instances = build_instances([BOXES[0]] * 9 + [BOXES[1]], [0] * 9 + [1])
    transform = {
        "type": "ObjectCrop",
        "size": 64,
        "object_fraction": 1,
        "class_balance_power": power,
        "scale_range": (1, 1),
    }
    dataset = TrainingDataset(build_box_image_cache(tmp_path, instances=instances), [transform], seed=0)
    labels = [dataset[index, 0]["gt_bboxes_labels"][0] for index in range(600)]
    assert np.mean(labels) == pytest.approx(expected_fraction, abs=0.05)


def test_sample_depends_on_seed_and_index_but_not_on_access_order(tmp_path):
    pipeline = [
        {"type": "ObjectCrop", "size": 64},
        {"type": "ColourJitter"},
        {"type": "mmdet.RandomFlip", "prob": 0.5},
    ]

    def generate_images(seed, indices):
        dataset = TrainingDataset(build_box_image_cache(tmp_path), pipeline, seed)
        return [dataset[index, 0]["img"] for index in indices]

    expected = generate_images(0, range(8))
    np.testing.assert_array_equal(generate_images(0, reversed(range(8))), expected[::-1])
    assert not np.array_equal(generate_images(1, range(8)), expected)


@pytest.mark.parametrize(("large_image_pixels", "expected_type"), [(10**6, np.ndarray), (100, np.memmap)])
def test_image_beyond_memory_limit_has_same_pixels(tmp_path, monkeypatch, large_image_pixels, expected_type):
    monkeypatch.setattr("mmtiny.data.pipeline.image_cache.LARGE_IMAGE_PIXELS", large_image_pixels)
    cache = build_box_image_cache(tmp_path, memory_bytes=120 * 200 * 3)
    assert cache[0] is cache[0]
    assert cache[1] is not cache[1]
    assert type(cache[1]) is expected_type
    np.testing.assert_array_equal(cache[0], cache[1])
    assert [path.name for path in tmp_path.iterdir()] == ["a.tif"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_data_loader_workers_do_not_leak_memory(tmp_path):
    dataset = TrainingDataset(build_box_image_cache(tmp_path), [{"type": "ObjectCrop", "size": 128}], seed=0)

    def measure_resident_bytes(samples):
        collate_samples(samples)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    loader = DataLoader(
        dataset,
        batch_sampler=[[(index, 0.0)] for index in range(2000)],
        num_workers=2,
        collate_fn=measure_resident_bytes,
        multiprocessing_context="fork",
    )
    resident_bytes = list(loader)
    # Retaining every sample would add 44 MB to each worker.
    assert max(resident_bytes[-2:]) - max(resident_bytes[200:202]) < 10e6
