"""Every use of Ray's private names. `names.py` lists them, and checks them when a job starts."""
