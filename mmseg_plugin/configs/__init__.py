"""Base configs to inherit."""
