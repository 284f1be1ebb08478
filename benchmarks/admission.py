"""The rows that `admit_after` saves, over one pass of a Parquet log in the order of its rows."""

import argparse
import json

import pyarrow.parquet
import torch
from workloads import RULES, print_table

import longtail as lt


def one_pass(column, ids, admit_after, batch):
    table = lt.Table(column, 4, admit_after=admit_after, init=lt.Uniform(1, 2))
    embeddings, served = lt.Embeddings([table], RULES["sgd"]), 0
    for own in ids.split(batch):
        rows = embeddings.lookup(column, own)
        served += int(rows[:, 0].count_nonzero())
        rows.backward(torch.zeros_like(rows))
        embeddings.optimizer.step()
    rows, distinct = embeddings.stats()[column].rows, len(ids.unique())
    return {
        **{"column": column, "admit_after": admit_after, "ids": distinct, "rows": rows},
        **{"rows saved": 1 - rows / distinct, "uses that had a row": served / len(ids)},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("columns", nargs="+", help="of integer ids")
    parser.add_argument("--admit-after", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    log = pyarrow.parquet.read_table(args.file, columns=args.columns)
    rows = [
        one_pass(column, torch.tensor(log[column].to_numpy()), chance, args.batch)
        for column in args.columns
        for chance in args.admit_after
    ]
    if args.json:
        print(json.dumps(rows))
    else:
        print_table(f"{log.num_rows:,} rows", rows)


if __name__ == "__main__":
    main()
