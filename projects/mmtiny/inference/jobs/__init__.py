"""The `predict` job: inference on many files, and its output directory."""
