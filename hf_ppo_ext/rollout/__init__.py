"""From dataset rows to sampled episodes."""
