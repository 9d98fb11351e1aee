"""Default training on a small, wide table does a bounded amount of work."""

import numpy as np
import pandas as pd

import ffmcli
from ffmcli.training import cost
from ffmcli.training.loop import EpochLoop


def test_wide_noise_trains_for_few_epochs(monkeypatch):
    runs, run_epochs = [], EpochLoop.run_epochs

    def record_run(self):
        model = run_epochs(self)
        runs.append((model.spec.factors, model.record.history[-1].epoch))
        return model

    monkeypatch.setattr(EpochLoop, "run_epochs", record_run)
    # So that 20 columns count as 200, which would take a hundred times as long.
    monkeypatch.setattr(cost, "_CHEAP_EPOCH_PAIRS", 100_000)
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(2000, 20))).add_prefix("c")
    ffmcli.train(rows.assign(click=random.integers(2, size=2000)), label="click")
    factors, epochs = zip(*runs, strict=True)
    assert max(factors) == 8
    assert sum(epochs) < 30
