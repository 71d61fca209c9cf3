"""The sources of a predictor's outputs, one file each. `registry` lists them."""
