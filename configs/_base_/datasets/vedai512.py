"""VEDAI at 512 px, in RGB."""

_base_ = ["vedai1024.py"]
dataset = dict(labels="512")
