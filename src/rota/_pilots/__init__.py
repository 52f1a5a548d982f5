"""Borrowing nodes from a Slurm cluster. It runs in the lender's own account, and uses only the public API."""
