"""VEDAI at 1024 px, with RGB and infrared as one four-channel input."""

_base_ = ["vedai1024.py"]
dataset = dict(modality="fused")
