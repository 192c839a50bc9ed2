"""Plans a convolution's three passes."""
