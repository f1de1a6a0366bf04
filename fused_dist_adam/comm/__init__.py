"""Process groups, and everything that travels between ranks."""
