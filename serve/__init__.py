"""The HTTP server. It sees queries and events, never an array."""
