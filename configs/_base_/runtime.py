default_scope = "mmtiny"
randomness = dict(seed=0)
amp = "auto"  # mixed precision if the hardware supports it; or True or False
input_channels = None  # None derives it from the dataset
levels = None  # Speck's feature map strides; None derives it from the box sizes
augment_on_device = "auto"  # on the GPU if the images fit in its memory; or True or False
cuda_graphs = "auto"  # capture and replay the training step if it is capture-safe; or False
compile = False  # True for torch.compile, or "graphs" for CUDA graphs too
cache_gb = 2.0  # size of each process's memory cache of decoded images
load_from = None  # a checkpoint or shipped weights to fine-tune, as --weights
pretrained = False  # True downloads timm's backbone weights; or a weights file, as --pretrained
log_level = "INFO"  # level of the log file
env_cfg = dict(cudnn_benchmark=True)
visualizer = dict(type="Visualizer", vis_backends=[])
default_hooks = dict(
    param_scheduler=dict(type="LRScheduleHook"),
    ema=dict(type="ProgressEMAHook"),
    history=dict(type="HistoryHook"),
    logger=dict(type="ProgressHook"),
    checkpoint=dict(type="AtomicCheckpointHook", seconds=60),
)
custom_hooks = []
