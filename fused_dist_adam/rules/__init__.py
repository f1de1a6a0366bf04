"""The Adam update: its coefficients, and the kernel launches that apply them."""
