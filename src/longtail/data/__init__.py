"""Files to batches.

`sources` turns any file into blocks of columns. `infer` chooses a `Schema` from the first rows,
`encode` converts blocks by it into `rows`, `spool` keeps and shuffles those, and `batches` makes
tensors of them. `rounds` orders the reading so that training can start before it ends.
"""
