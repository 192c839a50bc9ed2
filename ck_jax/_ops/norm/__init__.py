"""Layer, RMS and group normalization."""
