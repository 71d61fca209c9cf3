"""Running a predictor over inputs: on a CPU or a GPU, in float32 or fast and verified."""
