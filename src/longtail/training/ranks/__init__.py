"""A run on several processes: starting them, joining them, and keeping their networks alike."""
