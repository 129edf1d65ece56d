"""Fitting a critic to a frozen policy, and measuring it."""
