"""Inference: from pixels to detections. Running an export does not import torch."""
