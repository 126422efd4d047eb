"""The export formats, one per module. `table` lists them."""
