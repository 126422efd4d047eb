"""Exporting a model for deployment, with INT8 quantization and verification."""
