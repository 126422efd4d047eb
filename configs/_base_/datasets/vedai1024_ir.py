"""VEDAI at 1024 px, in infrared."""

_base_ = ["vedai1024.py"]
dataset = dict(modality="ir")
