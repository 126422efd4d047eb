"""The mmcv operator substitutes, the MMEngine patches and deferred imports."""

import builtins
import sys
from types import ModuleType

import pytest
import torch
import torchvision

from mmtiny.compat import mmcv_ops
from mmtiny.compat.lazy_imports import LazyProxy, defer_imports
from mmtiny.registry import register_models

# isort: split
from mmcv import ops
from mmengine.config import Config

register_models()


def test_nms_matches_hand_computed_values():
    boxes = torch.tensor([[0.0, 0, 10, 10], [5, 0, 15, 10], [0, 0, 10, 9]])
    scores = torch.tensor([0.9, 0.8, 0.7])
    assert ops.nms(boxes, scores, 0.35)[1].tolist() == [0, 1]  # IoU 50 / 150
    assert ops.nms(boxes, scores, 0.35, offset=1)[1].tolist() == [0]  # IoU 66 / 176


def test_roi_align_and_gradient_match_torchvision():
    features = torch.rand(2, 3, 12, 12, requires_grad=True)
    rois = torch.tensor([[0, 1.0, 2, 15, 20], [1, 4, 4, 9, 11]])
    actual = ops.roi_align(features, rois, 3, 0.5)
    expected = torchvision.ops.roi_align(features, rois, 3, 0.5, 0, True)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output.square().sum(), features) for output in (actual, expected))
    )


def test_missing_operator_error_names_operator():
    with pytest.raises(mmcv_ops.MissingOperatorError, match="'softnms'"):
        ops.soft_nms(torch.tensor([[0.0, 0, 1, 1]]), torch.ones(1))


def test_install_keeps_compiled_mmcv(monkeypatch, tmp_path):
    (tmp_path / "_ext.py").touch()
    package = ModuleType("mmcv")
    package.__path__ = [str(tmp_path)]
    monkeypatch.setitem(sys.modules, "mmcv", package)
    monkeypatch.delitem(sys.modules, "mmcv._ext")
    mmcv_ops.install()
    assert "mmcv._ext" not in sys.modules


def test_package_paths_resolve_without_pkg_resources(tmp_path):
    (tmp_path / "child.py").write_text("_base_ = ['mmdet::_base_/models/retinanet_r50_fpn.py']")
    assert Config.fromfile(tmp_path / "child.py").model.type == "RetinaNet"


def test_deferred_imports_resolve_on_use_and_affect_only_upstream():
    statements = """
import scipy.linalg
import matplotlib.colors as colors
from scipy.optimize import linear_sum_assignment
"""
    upstream = {"__name__": "mmdet.models"}
    other = {"__name__": "transformers"}
    original_import = builtins.__import__
    with defer_imports():
        for namespace in (upstream, other):
            exec(statements, namespace)
    assert builtins.__import__ is original_import
    for name in ("scipy", "colors", "linear_sum_assignment"):
        assert isinstance(upstream[name], LazyProxy)
        assert not isinstance(other[name], LazyProxy)
    assert upstream["scipy"].linalg.det([[2, 0], [0, 3]]) == pytest.approx(6)
    assert upstream["colors"].CSS4_COLORS["red"] == "#FF0000"
    assert upstream["linear_sum_assignment"]([[5, 1], [1, 5]])[1].tolist() == [1, 0]
