"""The settings, and their checks."""

from .settings import OnPolicyConfig, PPOConfig

__all__ = ["OnPolicyConfig", "PPOConfig"]
