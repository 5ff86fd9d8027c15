"""What runs on the cluster, with a folder for each kind of process. docs/contributing.md has a diagram."""
