"""What runs in the same process as the user's training function."""
