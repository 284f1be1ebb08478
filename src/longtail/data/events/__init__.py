"""A log of who met what: its vocabularies, each user's history, and batches of histories."""
