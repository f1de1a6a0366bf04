"""How updated weights reach the other ranks, and how a model waits for them."""
