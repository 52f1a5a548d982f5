"""The simulator: the real core and policy on a virtual clock, fed from a job log."""
