"""Exports, checkpoints, model cards and the Hub."""
