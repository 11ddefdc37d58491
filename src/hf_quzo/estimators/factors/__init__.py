"""What `probe` and `backprop` share: a pass up to the head, each layer's gradient, and Adam on low-rank factors."""
