"""The `probe` estimator, whose signal travels between sublayers by Jacobians that forward passes measure."""
