"""Any dataset: specify it with --data. docs/data.md lists the other keys."""

dataset = dict(root=None, classes=None)
