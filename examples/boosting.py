"""Trains an XGBoost model on rows that are spread over the ranks.

    pip install scikit-learn xgboost-cpu
    paceline run -n 4 -- python examples/boosting.py

XGBoost cannot use another library's collectives, so its own traffic goes over unencrypted TCP.
Paceline starts the ranks, broadcasts the address of XGBoost's tracker, and names any rank that
dies.
"""

import hashlib
import json
import os
from typing import Any

import numpy as np
import paceline
import xgboost
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

PARAMETERS = {"objective": "multi:softmax", "num_class": 10, "max_depth": 4, "nthread": 1}
ROUNDS = 20


def load() -> Any:
    return train_test_split(*load_digits(return_X_y=True), test_size=0.2, random_state=0)


def main() -> None:
    rows, test_rows, labels, test_labels = load()
    comm, tracker, invitation = paceline.connect(), None, None
    if comm.rank == 0:
        address = os.environ.get("MASTER_ADDR", "127.0.0.1")
        tracker = xgboost.RabitTracker(comm.size, address, sortby="task")
        tracker.start()
        invitation = np.array(json.dumps(tracker.worker_args()))
    arguments = json.loads(str(comm.broadcast(invitation)))

    # The tracker numbers its workers in the order of their task IDs, so zero-pad the ranks.
    with xgboost.collective.CommunicatorContext(**arguments, dmlc_task_id=f"{comm.rank:06}"):
        mine = slice(comm.rank, None, comm.size)
        booster = xgboost.train(PARAMETERS, xgboost.DMatrix(rows[mine], labels[mine]), ROUNDS)
    if tracker:
        tracker.wait_for()

    predicted = booster.predict(xgboost.DMatrix(test_rows))
    digest = hashlib.sha256(predicted.tobytes()).hexdigest()[:16]
    accuracy = np.mean(predicted == test_labels)
    print(f"rank {comm.rank}: predictions {digest}; held-out accuracy: {accuracy:.2%}")


if __name__ == "__main__":
    main()
