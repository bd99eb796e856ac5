"""`offtarget bench`: the kernels and a GRPO step, timed on random weights of the models' shapes."""
