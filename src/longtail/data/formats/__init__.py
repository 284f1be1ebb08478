"""Bytes to columns. `sources` opens a file of any format, and gives blocks of `RawRows`."""
