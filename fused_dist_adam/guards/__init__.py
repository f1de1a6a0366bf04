"""Watches what a script does, from outside the core, which never imports it."""
