"""From backward to the gradients that a step reads, in each `grad_mode`."""
