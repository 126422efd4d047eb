"""Loading datasets and predictions: discovering annotation files, resolving images, and validating boxes."""
