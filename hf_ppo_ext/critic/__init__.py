"""A trained critic, put to use."""
