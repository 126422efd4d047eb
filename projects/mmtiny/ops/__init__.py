"""Box geometry and NMS on NumPy arrays. Nothing here imports torch."""
