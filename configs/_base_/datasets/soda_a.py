"""SODA-A, as full-size images or as tiles. Its tenth category marks ignore regions."""

dataset = dict(
    root="data/soda_a",
    classes=(
        "airplane",
        "helicopter",
        "small-vehicle",
        "large-vehicle",
        "ship",
        "container",
        "storage-tank",
        "swimming-pool",
        "windmill",
    ),
    overhead=True,
)
