"""Running a function on a group of Ray Train workers."""
