"""The training data pipeline: image cache, augmentation and batching. The only part of `data` that imports torch."""
