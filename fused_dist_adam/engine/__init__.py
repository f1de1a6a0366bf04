"""Building an optimizer's working parts, checking them, and stepping them."""
