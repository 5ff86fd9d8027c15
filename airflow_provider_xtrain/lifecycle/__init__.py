"""What happens to runs between their attempts: finding, rewinding, finishing, warm-starting and deleting them."""
