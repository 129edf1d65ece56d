"""Metrics, sampled completions and trackers."""
