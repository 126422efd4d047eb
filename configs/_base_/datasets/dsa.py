"""Intracranial aneurysms in digital subtraction angiograms. AS-YOLO's own images are private."""

dataset = dict(root="data/dsa", classes=("sidewall", "bifurcation"))
