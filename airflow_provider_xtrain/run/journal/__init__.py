"""A run's journal: its entries, the state that they add up to, and the folder that holds it."""
