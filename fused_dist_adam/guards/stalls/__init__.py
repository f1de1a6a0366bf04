"""Explains a hang: which rank is where, and what it waits for. Nothing here ever stops a rank."""
