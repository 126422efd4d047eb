"""ARCADE's stenosis task: coronary X-ray angiograms."""

dataset = dict(root="data/arcade", classes=("stenosis",))
