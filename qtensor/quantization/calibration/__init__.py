"""Running a model on calibration batches, in stages: observe, solve, apply, evaluate."""
