"""The words of rota: units, task sets, jobs, attempts and nodes. Imports nothing else of ours."""
