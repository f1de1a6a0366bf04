"""Opens the stored data of earlier releases."""
