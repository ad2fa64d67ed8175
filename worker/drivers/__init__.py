"""The ways to run a task: as a process, as a container, or not at all."""
