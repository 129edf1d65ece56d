"""Episodes in which the policy calls tools."""
