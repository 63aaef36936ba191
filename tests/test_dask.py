import importlib.util
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from processes import run


def search_both_ways():
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import joblib
    import psutil
    from dask_search import Client, grid_search, local_cluster, waves

    X, y = waves(30)
    serial = grid_search(epochs=2).fit(X, y)
    with local_cluster(2) as cluster, Client(cluster) as client:
        with joblib.parallel_config(backend="dask"):
            spread = grid_search(epochs=2).fit(X, y)
        tasks = client.run(lambda dask_worker: dask_worker.state.executed_count)
        assert not any(client.run(os.getenv, "MALLOC_TRIM_THRESHOLD_").values())
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        hosts = {socket.laddr.ip for process in processes for socket in process.net_connections()}
    assert len(tasks) == 2 and min(tasks.values()) > 0
    assert hosts == {"127.0.0.1"}
    for name in "params", "split0_test_score", "split1_test_score", "split2_test_score":
        np.testing.assert_equal(spread.cv_results_[name], serial.cv_results_[name])
    assert len(set(serial.cv_results_["mean_test_score"])) == 8
    np.testing.assert_array_equal(spread.predict_proba(X), serial.predict_proba(X))


def test_a_grid_search_on_a_cluster_gives_the_results_of_the_serial_one():
    if importlib.util.find_spec("distributed") is None:
        pytest.skip("needs the dask extra")
    # As many threads as Dask gives each worker.
    run("test_dask.search_both_ways", OMP_NUM_THREADS="1")
