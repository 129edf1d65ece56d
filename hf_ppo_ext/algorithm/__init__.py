"""Pure tensor functions. This package imports only torch."""
