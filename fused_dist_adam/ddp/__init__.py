"""Living with a DistributedDataParallel wrapper: leaving the reduction to it, or taking that over."""
