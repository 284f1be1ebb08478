"""From files to batches, by way of `formats`, `schema` and `feed`, in that order."""
