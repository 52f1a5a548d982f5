"""The pure core: an event in, facts and commands out.

An event is a call of an `on_…` function with the `State`, whose `now` the caller has set. The function
either raises `RotaError` having changed nothing, or leaves facts and commands for `State.take`.
"""
