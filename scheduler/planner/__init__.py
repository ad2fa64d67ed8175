"""Every decision, as a pure function: a snapshot in, decisions out."""
