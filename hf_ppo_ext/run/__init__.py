"""Building a run: its networks, its sampler, its scorer and its back end."""
