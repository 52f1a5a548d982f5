"""Gangs on a node: the host, which starts ranks and wires them up. Standard library only, for a quick start."""
