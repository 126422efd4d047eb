"""VEDAI at 1024 px, in RGB, with the paper's eight classes and a seeded 80/20 split."""

dataset = dict(
    root="data/vedai",
    classes=("car", "pickup", "camping", "truck", "other", "tractor", "boat", "van"),
    overhead=True,
    val_fraction=0,  # an official fold trains on its entire train list
)
