"""What a training run stores: checkpoints, model metadata and the work directory."""
