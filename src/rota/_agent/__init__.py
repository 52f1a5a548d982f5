"""The agent: offers this machine to a pool, and hands attempts to runners."""
