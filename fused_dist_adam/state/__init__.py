"""Where weights and optimizer state lie in memory, and which rank owns which elements."""
