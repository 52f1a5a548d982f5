"""Slurm's commands, as a translation onto the public API. Slurm's words stay in this package."""
