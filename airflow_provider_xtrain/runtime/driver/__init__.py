"""The Ray job's entry process. It imports neither Ray nor the user's code."""
