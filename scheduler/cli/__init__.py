"""The `berth` command, a thin layer over the client."""
