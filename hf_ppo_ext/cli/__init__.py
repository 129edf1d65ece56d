"""The `hf-ppo` command."""
