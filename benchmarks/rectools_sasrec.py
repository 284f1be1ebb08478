"""RecTools' SASRec, for recommending.py. It needs an older numpy, so it has its own environment:

    pip install "rectools[torch]==0.19.0" "pyarrow<21"

Only its fitting is timed. It pays for padding and for each negative, so it gets few of either:
with 256 negatives, or its full softmax, an epoch took some three times as long or more.
"""

import json
import logging
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Trainer
from rectools.dataset import Dataset
from rectools.models import SASRecModel

EPOCHS_AT_ONCE, PATIENCE = 4, 3
SETTINGS = {
    "n_blocks": 1,
    "n_heads": 2,
    "n_factors": 64,
    "dropout_rate": 0.5,
    "session_max_len": 12,
    "loss": "sampled_softmax",
    "n_negatives": 64,
    "lr": 5e-3,
}


def dataset(events):
    columns = {"user_id": events["user"], "item_id": events["item"], "weight": 1.0}
    times = pd.to_datetime(events["order"], unit="s")
    return Dataset.construct(pd.DataFrame(columns | {"datetime": times}))


def quiet_trainer():
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return Trainer(accelerator="cpu", **dict.fromkeys(off, False))


def main(folder, minutes):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.manual_seed(0)
    events = pd.read_parquet(folder / "train.parquet").sort_values(["user", "order"])
    is_last = ~events.duplicated("user", keep="last")
    whole, fitted, held = dataset(events), dataset(events[~is_last]), events[is_last]
    model = SASRecModel(**SETTINGS, get_trainer_func=quiet_trainer)

    def lists(histories, k):
        found = model.recommend(held["user"], histories, k, True, on_unsupported_targets="ignore")
        return found.rename(columns={"user_id": "user", "item_id": "item"})

    best, seconds, waited = {"ndcg": -1}, 0, 0
    while waited < PATIENCE and seconds < 60 * minutes:
        started = time.perf_counter()
        model.fit_partial(fitted, EPOCHS_AT_ONCE, EPOCHS_AT_ONCE)
        seconds, waited = seconds + time.perf_counter() - started, waited + 1
        ndcg = (1 / np.log2(lists(fitted, 10).merge(held)["rank"] + 1)).sum() / len(held)
        print(f"    {seconds:.0f} s: validation NDCG@10 {ndcg:.4f}", flush=True)
        if ndcg > best["ndcg"]:
            best, waited = {"ndcg": ndcg, "seconds": seconds}, 0
            weights = {name: own.clone() for name, own in model.torch_model.state_dict().items()}
    model.torch_model.load_state_dict(weights)
    lists(whole, 20).to_parquet(folder / "rectools.parquet")
    (folder / "rectools.json").write_text(json.dumps(best | {"converged": waited == PATIENCE}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
