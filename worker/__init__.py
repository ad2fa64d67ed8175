"""The agent that runs the tasks assigned to one node."""
