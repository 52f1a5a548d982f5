"""The web page's files, what guards them, and the relay that brings them to a browser."""
