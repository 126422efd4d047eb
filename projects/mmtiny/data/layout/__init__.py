"""Dataset layouts: the files in a dataset directory, and what their names imply."""
