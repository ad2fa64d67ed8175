"""Manifests, quantities and the lifecycle. No I/O."""
