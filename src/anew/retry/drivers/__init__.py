"""The drivers. Each runs attempts in its own way, and tells the run how they ended."""
