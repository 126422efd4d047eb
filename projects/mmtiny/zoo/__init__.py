"""Built-in configs and pretrained weights, by name. Imports only the standard library."""
