"""MMEngine's Runner with mmtiny's loops, optimizer and checkpoints."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from mmengine.config import Config
from mmengine.dist import all_gather_object, is_distributed, master_only
from mmengine.logging import MMLogger
from mmengine.model import MMDistributedDataParallel, is_model_wrapper, revert_sync_batchnorm
from mmengine.runner import Runner, set_random_seed
from torch import Tensor, nn
from torch.utils.data import DataLoader

from mmtiny.checkpoints.checkpoint import Checkpoint, load_weights
from mmtiny.checkpoints.metadata import DEFAULT_SCORE_THRESHOLD, ModelMetadata
from mmtiny.checkpoints.work_dir import WorkDirectory
from mmtiny.compat.mlflow_defaults import set_mlflow_defaults
from mmtiny.config.loader import WRITE_ERRNOS
from mmtiny.config.validation import get_type_name
from mmtiny.data.dataset import Dataset
from mmtiny.data.pipeline.collate import collate_samples
from mmtiny.data.pipeline.gpu_warp import GpuWarper
from mmtiny.data.pipeline.training_dataset import TrainingDataset
from mmtiny.engine import autotune
from mmtiny.engine.annotation_hashes import hash_splits
from mmtiny.engine.budget import Budget
from mmtiny.engine.cuda_graphs import enable_cuda_graphs, is_capture_safe
from mmtiny.engine.fine_tuning import (
    ModelSnapshot,
    build_initial_model,
    load_finetuning_weights,
    load_pretrained_backbone,
)
from mmtiny.engine.hooks import (
    AtomicCheckpointHook,
    HistoryHook,
    ProgressEMAHook,
    has_custom_hooks,
    resolve_default_hooks,
)
from mmtiny.engine.optim.constructor import build_optim_wrapper
from mmtiny.engine.train_loop import StepSampler, TrainLoop
from mmtiny.engine.val_loop import ValLoop
from mmtiny.errors import UserError
from mmtiny.inference.backends.pytorch import get_default_device
from mmtiny.models.builder import build_model
from mmtiny.models.fusion import to_channels_last
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.config_tree import iter_nested_dicts
from mmtiny.utils.files import open_atomic
from mmtiny.utils.outputs import is_unmodified_output, wrap_write_errors
from mmtiny.utils.signals import ignore_interrupts


class TinyRunner(Runner):
    """Trains the model of a derived config.

    Args:
        train_dataset: Produces the augmented samples of the train split of `dataset`.
        metadata: The classes, preprocessing and image hashes that every checkpoint stores.
        initial_checkpoint: The weights to fine-tune.
        pretrained: A file of backbone weights, or True to download them.

    Attributes:
        ema_hook, history_hook, checkpoint_hook: The owners of the EMA model, the history and the best metrics.
        val_split: The split that the validation loop evaluates. If it is "test", its metrics select nothing.
        resumed_val_count: The number of val images that the run used before it was resumed.
        initial_model: When fine-tuning, the initial weights, until the first step.
        split_hashes: Hashes of the "train" and "val" annotations.
        exit_stack: The caller closes it when training ends, also on an error.
    """

    def __init__(
        self,
        cfg: Config,
        work_directory: WorkDirectory,
        budget: Budget,
        train_dataset: TrainingDataset,
        dataset: Dataset,
        metadata: ModelMetadata,
        initial_checkpoint: Checkpoint | None,
        pretrained: bool | str,
    ) -> None:
        self.work_directory = work_directory
        self.budget = budget
        self.dataset = dataset
        self.metadata = metadata
        self.val_split = "val" if "val" in dataset.splits else "test"
        self.resumed_val_count: int | None = None
        self.split_hashes = hash_splits(dataset.get_split("train"), dataset.get_split(self.val_split))
        self.initial_model: ModelSnapshot | None = None
        self.exit_stack = ExitStack()
        if "MLflowVisBackend" in map(get_type_name, iter_nested_dicts(cfg.visualizer)):
            set_mlflow_defaults()
        set_random_seed(cfg.randomness.seed)
        super().__init__(
            model=build_model(cfg.model),
            work_dir=str(work_directory.path),
            default_hooks=resolve_default_hooks(cfg),
            log_processor={"by_epoch": False, **cfg.get("log_processor", {})},
            custom_hooks=deepcopy(cfg.custom_hooks),
            launcher="pytorch" if is_distributed() else "none",
            env_cfg=cfg.env_cfg,
            log_level=cfg.log_level,
            visualizer=deepcopy(cfg.visualizer),
            default_scope=cfg.default_scope,
            randomness=cfg.randomness,
            experiment_name=f"run{uuid4().hex}",  # MMEngine shares loggers between runners of the same name.
            cfg=cfg,
        )
        self.exit_stack.callback(self.visualizer.close)
        self.visualizer.dataset_meta = train_dataset.metainfo
        if mlflow_backend := self.visualizer.get_backend("MLflowVisBackend"):
            # The backend logs this directory's files as artifacts when it closes.
            mlflow_backend.cfg = Config({"work_dir": self.work_dir})
        self.ema_hook = self._get_hook(ProgressEMAHook)
        self.history_hook = self._get_hook(HistoryHook)
        self.checkpoint_hook = self._get_hook(AtomicCheckpointHook)

        self._initialize_network()
        if pretrained:
            load_pretrained_backbone(self.network, pretrained)
        if initial_checkpoint:
            load_finetuning_weights(initial_checkpoint, self.network, cfg, metadata.preprocess)
            if self.val_split == "val":
                self.initial_model = build_initial_model(initial_checkpoint, cfg, metadata.preprocess)
        self.ema_hook.attach_network(self.network)
        self._build_loops(train_dataset, dataset.get_split(self.val_split))
        autotune.compile_network(
            self.network, cfg.get("compile", False), self.optim_wrapper.accumulation_steps
        )

    def _initialize_network(self) -> None:
        """MMEngine writes its initialization summary to the log file directly, bypassing the handler."""
        try:
            super()._init_model_weights()
        except OSError as error:
            if error.errno not in WRITE_ERRNOS:
                raise
            with wrap_write_errors(Path(self.logger.log_file)):
                raise

    def _get_hook[HookType](self, hook_type: type[HookType]) -> HookType:
        for hook in self.hooks:
            if isinstance(hook, hook_type):
                return hook
        raise UserError(
            f"default_hooks lacks {hook_type.__name__}. Keep it, and list other hooks in custom_hooks."
        )

    def _build_loops(self, train_dataset: TrainingDataset, val_images: Sequence[ImageRecord]) -> None:
        cfg = self.cfg
        device = get_default_device()
        self.dtype = autotune.select_autocast_dtype(cfg.amp, device)
        if cfg.batch_size % self.world_size:
            raise UserError(
                f"batch_size {cfg.batch_size} is not divisible by {self.world_size} processes. Set a multiple."
            )
        rank_batch_size = cfg.batch_size // self.world_size
        example = train_dataset[0, 0.0]
        warper = None
        if autotune.should_warp_on_device(cfg.get("augment_on_device", "auto"), train_dataset, device):
            warper = GpuWarper(train_dataset.image_cache, device, bool(cfg.get("compile")))
            train_dataset.warp_on_cpu = False

        max_batch_size = cfg.train_dataloader.batch_size
        max_batch_size = max_batch_size or autotune.estimate_max_batch_size(self.network, example, self.dtype)
        size_limit = min(*all_gather_object(max_batch_size), rank_batch_size)
        micro_batch_size = next(size for size in range(size_limit, 0, -1) if rank_batch_size % size == 0)
        self.optim_wrapper = self._build_optim_wrapper(rank_batch_size // micro_batch_size)
        # A CUDA graph retains its memory, so validation needs as much again.
        has_graph_memory = max_batch_size >= 2 * rank_batch_size
        if self._allows_cuda_graphs() and has_graph_memory and device.type == "cuda":
            enable_cuda_graphs(self.network, self.optim_wrapper.optimizer)

        sampler = StepSampler(self.budget, micro_batch_size, self.optim_wrapper.accumulation_steps)
        dataloader = self._build_train_dataloader(train_dataset, sampler, device)
        self._train_loop = TrainLoop(self, dataloader, self.budget, warper)
        self._val_loop = ValLoop(self, val_images)

    def _build_optim_wrapper(self, micro_batches_per_batch: int) -> Any:
        cfg = self.cfg
        options = deepcopy(cfg.optim_wrapper.to_dict())
        batches_per_step = options.get("accumulative_counts", 1)
        if cfg.auto_scale_lr.enable:
            options["optimizer"]["lr"] *= (
                batches_per_step * cfg.batch_size / cfg.auto_scale_lr.base_batch_size
            )
        options["accumulative_counts"] = batches_per_step * micro_batches_per_batch
        options["dtype"] = self.dtype
        return build_optim_wrapper(self.network, options)

    def _build_train_dataloader(
        self, train_dataset: TrainingDataset, sampler: StepSampler, device: torch.device
    ) -> DataLoader:
        options = {key: value for key, value in self.cfg.train_dataloader.items() if key != "batch_size"}
        if options["num_workers"] is None:
            options["num_workers"] = autotune.select_num_workers(device)
        if options["num_workers"]:
            options |= {"multiprocessing_context": "fork", "worker_init_fn": ignore_interrupts}
        # A separate generator keeps the data loader from advancing the global random state.
        return DataLoader(
            train_dataset,
            batch_sampler=sampler,
            collate_fn=collate_samples,
            generator=torch.Generator(),
            **options,
        )

    def _allows_cuda_graphs(self) -> bool:
        """A custom hook may modify the network, and DDP and torch.compile need its forward method to run."""
        setting = self.cfg.get("cuda_graphs", "auto")
        if setting not in ("auto", False):
            raise UserError(f"cuda_graphs is {setting!r}. Use 'auto' or False.")
        needs_eager_mode = has_custom_hooks(self.hooks) or self.distributed or self.cfg.get("compile", False)
        return setting == "auto" and not needs_eager_mode and is_capture_safe(self.network)

    @property
    def network(self) -> nn.Module:
        """The model without its DDP wrapper."""
        return self.model.module if is_model_wrapper(self.model) else self.model

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        """MMEngine passes a GPU index to DDP even on a CPU, and may select a device without float64."""
        device = get_default_device()
        model = to_channels_last(model.to(device))
        if self.distributed and device.type == "cuda":
            return super().wrap_model(model_wrapper_cfg, model)
        model = revert_sync_batchnorm(model)
        if not self.distributed:
            return model
        return MMDistributedDataParallel(
            module=model,
            broadcast_buffers=False,
            find_unused_parameters=self.cfg.get("find_unused_parameters", False),
        )

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        """MMEngine's logger writes only to the log file, because standard output is reserved for results."""
        logger = super().build_logger(*args, **kwargs)
        for handler in logger.handlers:
            if isinstance(handler, logging.FileHandler):
                self._manage_log_file(logger, handler)
            else:
                # Not removed: MMEngine keeps using this logger after the run, and would fall back to stderr.
                handler.setLevel(logging.CRITICAL + 1)
        return logger

    def _manage_log_file(self, logger: MMLogger, handler: logging.FileHandler) -> None:
        """Raise an `OutputError` for a failed write, and close the file with `exit_stack`."""

        def close_handler() -> None:
            logger.removeHandler(handler)
            with suppress(OSError):  # Only the data of a write that has already failed is still buffered.
                handler.close()

        def handle_error(record: logging.LogRecord) -> None:
            error = sys.exception()
            if isinstance(error, OSError):
                close_handler()
                with wrap_write_errors(Path(handler.baseFilename)):
                    raise error
            logging.FileHandler.handleError(handler, record)

        handler.handleError = handle_error  # type: ignore[method-assign]
        self.exit_stack.callback(close_handler)

    @master_only
    def dump_config(self) -> None:
        path = self.work_directory.config_file
        if os.path.lexists(path) and not is_unmodified_output(path):
            return  # A resumed run keeps the user's edits.
        with open_atomic(path) as file:
            file.write(self.cfg.pretty_text.encode())

    def _maybe_compile(self, target: str) -> None:
        """No-op: MMEngine would compile the whole step, whose shapes depend on the ground truth."""

    def _init_model_weights(self) -> None:
        """No-op: the constructor initializes the weights, so that a checkpoint can be restored before `train`."""

    def get_validated_snapshot(self) -> ModelSnapshot:
        """The model that validation evaluates: the initial one before fine-tuning, else the EMA model."""
        if self.initial_model:
            return self.initial_model
        return ModelSnapshot(self.ema_hook.ema_model, self.cfg.to_dict(), self.metadata.preprocess)

    def save_checkpoint(
        self, out_dir: str, filename: str, file_client_args: Any = None, save_optimizer: bool = True, **_: Any
    ) -> None:
        """Write the EMA weights as an mmtiny checkpoint, which is resumable if `save_optimizer`."""
        checkpoint = self._build_checkpoint(self.cfg.to_dict(), self.metadata, self.ema_hook.state_dict())
        if save_optimizer:
            checkpoint.training_state = self.get_training_state()
        master_only(checkpoint.save)(Path(out_dir, filename))

    @master_only
    def save_best_checkpoint(self) -> None:
        snapshot = self.get_validated_snapshot()
        metadata = replace(self.metadata, preprocess=snapshot.preprocess)
        checkpoint = self._build_checkpoint(snapshot.config, metadata, snapshot.network.state_dict())
        hook_state = self.checkpoint_hook.state_dict()
        checkpoint.val_metrics = hook_state["best_metrics"] | {
            "score_threshold": hook_state["score_threshold"]
        }
        checkpoint.save(self.work_directory.best_checkpoint)

    def _build_checkpoint(
        self, config: dict[str, Any], metadata: ModelMetadata, state_dict: dict[str, Tensor]
    ) -> Checkpoint:
        score_threshold = self.checkpoint_hook.state_dict()["score_threshold"] or DEFAULT_SCORE_THRESHOLD
        cpu_state_dict = {name: tensor.cpu() for name, tensor in state_dict.items()}
        return Checkpoint(
            config, replace(metadata, score_threshold=score_threshold), cpu_state_dict, self.budget.step
        )

    def get_training_state(self) -> dict[str, Any]:
        """A checkpoint's `training_state`. Its keys are part of the checkpoint format."""
        state = {
            "weights": dict(self.network.state_dict()),
            "optimiser": self.optim_wrapper.state_dict(),
            "budget": self.budget.state_dict(),
            "history": self.history_hook.state_dict(),
            "random": torch.get_rng_state(),
            "val_count": len(self.val_loop.images),
            "split_hashes": self.split_hashes,
            "finished": self.train_loop.is_finished,
        }
        self.call_hook("before_save_checkpoint", checkpoint=state)
        return state

    def restore_state(self, checkpoint: Checkpoint, training_state: dict[str, Any], source: Path) -> None:
        """Restore the state that `save_checkpoint` wrote to `source`."""
        self.ema_hook.load_state_dict(checkpoint.state_dict, source)
        load_weights(self.network, training_state["weights"], source)
        self.optim_wrapper.load_state_dict(training_state["optimiser"])
        self.budget.load_state_dict(training_state["budget"])
        self.history_hook.load_state_dict(training_state["history"])
        self.resumed_val_count = training_state["val_count"]
        # best.pth is written first, so after a kill it may be newer than last.pth.
        best_path = self.work_directory.best_checkpoint
        best_metrics = Checkpoint.load(best_path).val_metrics if best_path.exists() else None
        self.checkpoint_hook.load_state_dict(
            {"best_metrics": best_metrics, "score_threshold": checkpoint.metadata.score_threshold}
        )
        self.call_hook("after_load_checkpoint", checkpoint=training_state)
        torch.set_rng_state(training_state["random"])
