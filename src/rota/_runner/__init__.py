"""The runner: a small process that runs one attempt at a time and outlives the agent.

It is the subreaper of its attempt, so every process below it belongs to that attempt, however it detached.
It uses only the standard library, because there is one for each busy slot.
"""
