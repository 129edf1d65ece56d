"""Requests for rollouts, and the sources of their episodes."""
