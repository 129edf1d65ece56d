"""Collectives between processes, and sharded tensors."""
