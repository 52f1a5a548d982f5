"""The one client of the HTTP API. Commands start quickly because it imports next to nothing."""
