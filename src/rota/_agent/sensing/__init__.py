"""Measuring this machine. Readers take the root of the file tree, and give None for what they cannot measure."""
