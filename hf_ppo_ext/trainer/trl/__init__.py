"""What scripts for TRL 1.12 expect of its trainer."""
