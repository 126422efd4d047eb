"""Data structures for images, annotations and detections. Nothing here imports torch."""
