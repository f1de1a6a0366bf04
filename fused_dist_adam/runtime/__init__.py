"""The core: the reductions during backward, the update, and the gathers after it."""
