"""From scored episodes to gradients."""
