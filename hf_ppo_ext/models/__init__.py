"""The networks, and what a forward pass reads from them."""
