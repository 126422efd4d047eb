"""DOTA-v1.0, as full-size images or as tiles."""

dataset = dict(
    root="data/dota",
    classes=(
        "plane",
        "baseball-diamond",
        "bridge",
        "ground-track-field",
        "small-vehicle",
        "large-vehicle",
        "ship",
        "tennis-court",
        "basketball-court",
        "storage-tank",
        "soccer-ball-field",
        "roundabout",
        "harbor",
        "swimming-pool",
        "helicopter",
    ),
    overhead=True,
)
