"""Plain data on tensors: spaces, constraints, linear maps, the residual, and protocols."""
