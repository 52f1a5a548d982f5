"""A home: the folder with all state, settings and credentials of one machine. Quick to import."""
