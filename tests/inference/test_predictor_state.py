"""The state that inference calls share."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import FrozenInstanceError

import numpy as np
import pytest

import mmtiny
from helpers import build_named_model, draw_boxes_image, write_geotiff
from mmtiny.inference.backends.pytorch import MMDetBackend
from mmtiny.inference.torch_loader import build_predictor
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.structures.image import ImageRecord


def draw_grid(object_size):
    """A 640 px image, whose estimated scale is 20 / `object_size`."""
    starts = range(40, 560, 160)
    return draw_boxes_image(
        (640, 640), [(x, y, x + object_size, y + object_size) for x in starts for y in starts]
    )


def test_images_with_disagreeing_scales_are_estimated_individually(backend):
    detector = mmtiny.Detector("any", score_threshold=0.75)
    for object_size in (40, 20) * 5:
        assert len(detector.predict(draw_grid(object_size))) == 16
    assert [len(detections) for detections in detector.predict_all([draw_grid(20)])] == [16]


def test_detector_stops_estimating_once_four_estimates_agree(backend):
    detector = mmtiny.Detector("any", score_threshold=0.75)
    for _ in range(4):
        detector.predict(draw_grid(40))
    backend.input_sizes.clear()
    assert len(detector.predict(draw_grid(40))) == 16
    assert backend.input_sizes == [(320, 320)]


def test_detector_is_shared_between_threads(backend):
    detector = mmtiny.Detector("any", score_threshold=0.75)
    with ThreadPoolExecutor(4) as executor:
        results = executor.map(detector.predict, [draw_grid(40), draw_grid(20)] * 3)
        assert [len(detections) for detections in results] == [16] * 6


def test_with_estimated_scales_fixes_scale_only_in_returned_predictor(backend, tmp_path):
    path = write_geotiff(tmp_path / "a.tif", draw_grid(40))
    images = [ImageRecord("a.tif", path=path, size_wh=(640, 640))]
    predictor = mmtiny.Detector("any").predictor
    estimated = predictor.with_estimated_scales(images)
    backend.input_sizes.clear()
    list(estimated.predict_records(images))
    assert backend.input_sizes == [(320, 320)]
    assert not predictor.scale_factors


def test_predictor_and_options_are_immutable(backend):
    bands = [1]
    predictor = mmtiny.Detector("any", bands=bands).predictor
    bands.append(2)
    assert predictor.preprocess.bands == (1,)
    assert predictor.with_options(flip_tta=True).options.flip_tta
    assert not predictor.options.flip_tta
    with pytest.raises(FrozenInstanceError):
        predictor.options.scale = 2
    with pytest.raises(FrozenInstanceError):
        predictor.preprocess = PreprocessConfig(3)


@pytest.mark.parametrize("model_name", ["retinanet", "faster_rcnn"])
def test_mmdet_backend_does_not_modify_test_cfg_during_inference(model_name):
    predictor = build_predictor(build_named_model(model_name), ["a", "b"], PreprocessConfig(3))
    assert isinstance(predictor.backend, MMDetBackend)
    model = predictor.backend.model

    def get_test_cfgs():
        return {name: deepcopy(getattr(module, "test_cfg", None)) for name, module in model.named_modules()}

    expected = get_test_cfgs()
    during_inference = []
    model.backbone.register_forward_hook(lambda *_: during_inference.append(get_test_cfgs()))
    predictor.predict_image(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
    assert during_inference == [expected]
    assert get_test_cfgs() == expected
