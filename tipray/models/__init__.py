"""A spec becomes a module, its preprocessing and its class names."""
