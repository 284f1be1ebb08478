"""Encoded rows to batches: `parsing` fills a `spool` in rounds, and `feeding` draws from it."""
