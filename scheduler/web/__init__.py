"""The read-only dashboard: pages rendered on the server from what the client returns."""
