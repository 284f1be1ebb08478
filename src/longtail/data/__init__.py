"""Files to batches.

`sources` turns any file into blocks of Arrow columns. `infer` chooses a `Schema` from the first
rows, `encode` converts blocks by it, `spool` keeps and shuffles the result, and `batches` makes
tensors of that.
"""
