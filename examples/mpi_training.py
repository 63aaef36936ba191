"""Train one model on several processes: mpiexec -n 2 python -m mpi4py examples/mpi_training.py

The task is to say which of a sequence's two halves has the larger sum.
"""

import argparse

import numpy as np
from mpi4py import MPI

import lstmfast as lf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoint", help="a file to save the run to, and to resume from")
    arguments = parser.parse_args()
    comm = MPI.COMM_WORLD

    # Each rank makes or reads only its own part of the data.
    x = np.random.default_rng(comm.rank).standard_normal((8192 // comm.size, 20, 1))
    y = (x[:, :10].sum(axis=(1, 2)) < x[:, 10:].sum(axis=(1, 2))).astype(int)
    held_out = len(x) // 8

    model = lf.Sequential(lf.LSTM(1, 32, return_sequences=False, seed=0), lf.Dense(32, 2, seed=0))
    history = lf.fit(
        model,
        x[held_out:],
        y[held_out:],
        loss="cross_entropy",
        optimizer=lf.Adam(model, lr=0.01, clip_norm=1.0),
        epochs=arguments.epochs,
        batch_size=max(64 // comm.size, 1),
        validation_data=(x[:held_out], y[:held_out]),
        checkpoint_path=arguments.checkpoint,
        seed=0,
        comm=comm,
    )
    if comm.rank == 0:
        print(f"{comm.size} ranks: validation loss {history['val_loss'][-1]:.3f}")


if __name__ == "__main__":
    main()
