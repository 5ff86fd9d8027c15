"""What a try, a stage and a failure lead to, and how that is recorded."""
