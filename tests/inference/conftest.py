import numpy as np
import pytest


@pytest.fixture
def backend(oracle_backend, monkeypatch):
    """A model trained on 320 px images whose score peaks for 20 px objects."""
    backend = oracle_backend(max_train_image_size=320)
    run_network = backend.run_network

    def run_scale_sensitive(images, low_latency):
        boxes, scores = run_network(images, low_latency)
        widths = np.maximum(boxes[..., 2:3] - boxes[..., :1], 1)
        return boxes, scores * 0.5 ** np.abs(np.log2(widths / 20))

    monkeypatch.setattr(backend, "run_network", run_scale_sensitive)
    return backend
