"""The GPU code path. The meta device holds no values, so any device synchronization fails on it."""

import pytest
import torch

import mmtiny
from helpers import TINY_RUN_OPTIONS, build_named_model, load_dataset, needs_cuda
from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.data.pipeline.collate import collate_samples
from mmtiny.data.pipeline.gpu_warp import GpuWarper
from mmtiny.data.pipeline.image_cache import ImageCache
from mmtiny.data.pipeline.training_dataset import TrainingDataset
from mmtiny.engine.cuda_graphs import enable_cuda_graphs, is_capture_safe
from mmtiny.engine.optim.constructor import build_optim_wrapper
from mmtiny.errors import UserError
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.models.fusion import to_channels_last

MODEL_NAMES = ["speck", "yolov8_n", "aid_yolo", "as_yolo"]


def build_batch_loader(synthetic_dataset, device):
    cache = ImageCache(load_dataset(synthetic_dataset).get_split("val"), PreprocessConfig(3), 1e9, None)
    samples = TrainingDataset(cache, [{"type": "Mosaic", "size": 64}, {"type": "ColourJitter"}], seed=0)
    samples.warp_on_cpu = False
    warper = GpuWarper(cache, device)

    def load_batch(start_index=0):
        batch = collate_samples([samples[start_index + offset, 0] for offset in range(4)])
        return batch.to_model_inputs(warper)

    return load_batch


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_forward_and_backward_read_no_device_values(synthetic_dataset, name):
    model = build_named_model(name, class_count=3).to("meta")
    data = model.data_preprocessor(build_batch_loader(synthetic_dataset, torch.device("meta"))())
    assert sum(len(sample.gt_instances) for sample in data["data_samples"]) > 0
    model.parse_losses(model(**data, mode="loss"))[0].backward()
    assert all(weight.grad.is_meta for weight in model.parameters())


@needs_cuda
@pytest.mark.parametrize("optimizer_type", ["MuonAdamW", "SGD"])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_train_step_does_not_synchronize(synthetic_dataset, name, optimizer_type):
    model = build_named_model(name, class_count=3).cuda()
    load_batch = build_batch_loader(synthetic_dataset, torch.device("cuda"))
    config = {
        "optimizer": {"type": optimizer_type, "lr": 1e-3},
        "dtype": torch.bfloat16,
        "clip_grad": {"max_norm": 10.0},
    }
    wrapper = build_optim_wrapper(model, config)
    enable_cuda_graphs(model, wrapper.optimizer)
    for _ in range(3):
        model.train_step(load_batch(), wrapper)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = model.train_step(load_batch(), wrapper)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses["loss"].isfinite()


@needs_cuda
@pytest.mark.parametrize("optimizer_type", ["MuonAdamW", "SGD"])
@pytest.mark.parametrize("name", [*MODEL_NAMES, "speck_oriented", "yolov9_s"])
def test_cuda_graph_steps_match_eager_steps(synthetic_dataset, name, optimizer_type):
    """Both start each step from the same weights, as rounding errors would otherwise accumulate."""
    load_batch = build_batch_loader(synthetic_dataset, torch.device("cuda"))
    eager_model, graphed_model = models = [
        to_channels_last(build_named_model(name, class_count=3).cuda()) for _ in range(2)
    ]
    wrappers = [
        build_optim_wrapper(model, {"optimizer": {"type": optimizer_type, "lr": 1e-3}}) for model in models
    ]
    enable_cuda_graphs(graphed_model, wrappers[1].optimizer)
    for step in range(6):
        graphed_model.load_state_dict(eager_model.state_dict())
        initial_state = flatten_state(eager_model)
        batch = load_batch(4 * step)
        losses = [
            model.train_step(batch, wrapper)["loss"].item()
            for model, wrapper in zip(models, wrappers, strict=True)
        ]
        assert losses[1] == pytest.approx(losses[0], rel=1e-3)
        for expected, actual, initial in zip(*map(flatten_state, models), initial_state, strict=True):
            assert (actual - expected).norm() < 0.05 * (expected - initial).norm()
    assert graphed_model.loss.backward_graph.graph


def flatten_state(model):
    """Two flat tensors: the parameters, and the BatchNorm statistics."""
    return [
        torch.cat([tensor.detach().flatten() for tensor in tensors if tensor.is_floating_point()])
        for tensors in (model.parameters(), model.buffers())
    ]


class CustomLayer(torch.nn.Identity):
    pass


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_custom_layer_is_not_capture_safe(name):
    model = build_named_model(name)
    assert is_capture_safe(model)
    model.neck.extra = CustomLayer()
    assert not is_capture_safe(model)


def test_non_dfl_head_is_not_capture_safe():
    assert not is_capture_safe(build_named_model("yolov5_n"))


@needs_cuda
@pytest.mark.parametrize("compile_mode", [False, True, "graphs"])
def test_speck_learns_on_gpu(synthetic_dataset, tmp_path, compile_mode):
    options = {"crop_size": 64, "train_cfg.max_iters": 300, "compile": compile_mode}
    assert mmtiny.train("speck", synthetic_dataset, tmp_path, cfg_options=options)["mAP50"] > 0.8


def test_compiled_run_saves_same_weights_as_eager_run(synthetic_dataset, tmp_path, monkeypatch):
    """An eager backend traces like Inductor, and needs no C compiler."""
    graphs = []
    original_compile = torch.compile

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda module, **_: original_compile(module, backend=record_graph))
    options = {"crop_size": 64, "batch_size": 4, "train_cfg.max_iters": 3}
    for compile_mode in (False, True):
        mmtiny.train(
            "speck",
            synthetic_dataset,
            tmp_path / str(compile_mode),
            cfg_options=options | {"compile": compile_mode},
        )
    eager, compiled = (Checkpoint.load(tmp_path / name / "best.pth") for name in ("False", "True"))
    assert len(graphs) == 2
    torch.testing.assert_close(compiled.state_dict, eager.state_dict)


def test_augment_on_device_rejects_cpu_transform(synthetic_dataset, tmp_path):
    pipeline = [{"type": "ObjectCrop"}, {"type": "mmdet.RandomFlip", "prob": 0.5}]
    options = TINY_RUN_OPTIONS | {"train_pipeline": pipeline, "augment_on_device": True}
    with pytest.raises(UserError, match="transform that runs on the CPU"):
        mmtiny.train("yolov8_n", synthetic_dataset, tmp_path, cfg_options=options)
