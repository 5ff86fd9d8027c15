"""The kinds of Ray cluster that a job can be sent to."""
