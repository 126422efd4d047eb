"""Image decoding and preprocessing. This package does not import torch."""
