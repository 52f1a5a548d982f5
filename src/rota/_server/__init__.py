"""The server: performs what the core decides, and answers the HTTP API."""
