"""What a failure is: its cause, and how it is described."""
