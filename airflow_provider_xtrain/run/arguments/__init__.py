"""The operators' arguments: their declarations and their checks."""
