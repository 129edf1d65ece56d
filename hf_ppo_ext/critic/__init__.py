"""Using, fitting and evaluating a critic."""
