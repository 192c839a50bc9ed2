"""`conv` and `conv_transpose`."""
