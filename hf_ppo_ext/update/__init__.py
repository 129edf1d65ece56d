"""One PPO update on a scored rollout."""
