"""What depends on a model's family, and loading and copying models."""
