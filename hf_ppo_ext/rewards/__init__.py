"""From episodes to rewards."""
