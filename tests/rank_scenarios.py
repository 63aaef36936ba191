"""What each rank of a job does in test_distributed.py. A scenario ends with its own assertions."""

import contextlib
import io
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import lstmfast as lf
from lstmfast.threads import default_thread_count
from lstmfast.training import mpi

WORLD = MPI.COMM_WORLD
RANK, LAST = WORLD.rank, WORLD.size - 1
BATCH = 3


def network(seed=0, dtype="float64", hidden=4, head=(), **options):
    body = lf.LSTM(3, hidden, 2, dtype=dtype, seed=seed, **options)
    return lf.Sequential(body, lf.Dense(hidden, 2, dtype=dtype, seed=seed), *head)


def shard(rank, count, ragged=True, weights=None, labels=False, tokens=False):
    """Lists, with an entry for each sample."""
    rng = np.random.default_rng(rank)
    lengths = rng.integers(0, 5 + 4 * rank, count) if ragged else np.full(count, 6)
    data = {
        "x": [rng.standard_normal((n, 3)) for n in lengths],
        "y": [rng.integers(2, size=n) if labels else rng.standard_normal((n, 2)) for n in lengths],
    }
    if tokens:
        data["x"] = [rng.integers(40, size=n) for n in lengths]
    if weights:
        # The first batch of rank 1 counts for nothing.
        counts = np.arange(count) >= BATCH * (rank == 1)
        data["sample_weight"] = list(weights * rng.uniform(0.1, 1 + 9 * rank, count) * counts)
    return data


def joined(shards):
    return [
        {name: [v for s in shards for v in s[name][start : start + BATCH]] for name in shards[0]}
        for start in range(0, max(len(s["x"]) for s in shards), BATCH)
    ]


def assert_same_on_all(*values):
    for theirs in WORLD.allgather(values):
        np.testing.assert_equal(theirs, values)


def compare(counts=(10, 5, 7), data=None, build=network, form=dict, rtol=1e-9, **options):
    """The ranks, from weights of their own, against one process on their joined batches."""

    def train(model, **own):
        # Adam would hide a gradient of the wrong scale.
        optimizer = lf.SGD(model, lf.schedules.Cosine(0.3, 40), momentum=0.5, clip_norm=0.5)
        history = lf.fit(model, optimizer=optimizer, epochs=2, progress=False, **own, **options)
        return model.parameters(), history

    shards = [shard(rank, counts[rank], **data or {}) for rank in range(WORLD.size)]
    whole = joined(shards)
    expected = train(build(0), x=whole, validation_data=whole)
    own = form(shards[RANK])
    batching = {"batch_size": BATCH, "shuffle": False} if "y" in own else {}
    validation = own if "y" in own else own["x"]
    found = train(build(RANK), **own, **batching, validation_data=validation, comm=WORLD)
    assert_same_on_all(found)
    del expected[1]["seconds"]
    for wanted, got in zip(expected, found, strict=True):
        for name, value in wanted.items():
            np.testing.assert_allclose(got[name], value, rtol, rtol, err_msg=name)
    assert found[1]["loss"][1] != found[1]["loss"][0]


def even_shards():
    compare((6, 6, 6), {"ragged": False})


def uneven_ragged_shards():
    compare()
    compare((2, 11, 4))


def a_rank_without_data():
    compare((7, 0, 2))
    compare((0, 7, 0))

    def as_arrays(own):
        return {"x": np.reshape(own["x"], (-1, 6, 3)), "y": np.reshape(own["y"], (-1, 6, 2))}

    compare((7, 0, 2), {"ragged": False}, form=as_arrays)


def ready_made_batches():
    for counts in (10, 5, 7), (4, 0, 0):
        compare(counts, form=lambda own: {"x": lambda: iter(joined([own]))})


def sample_weights_of_any_scale():
    compare(data={"weights": 1})
    for scale in 1e-60, 1e60:
        compare(data={"weights": scale}, build=lambda s: network(s, "float32"), rtol=1e-5)


def truncated_windows():
    compare(truncate=2)
    compare(data={"weights": 1}, truncate=3, checkpoint=2)


def stateful_batches():
    compare((9, 5, 3), truncate=4, stateful=True)


def frozen_layers_and_other_layouts():
    compare(frozen=[0])
    compare(build=lambda seed: network(seed, batch_first=False))


def a_crf():
    def build(seed):
        return network(seed, head=[lf.CRF(2, dtype="float64")])

    compare(data={"labels": True, "weights": 1}, build=build, loss="cross_entropy")


def a_sparse_embedding():
    def build(seed):
        table = lf.Embedding(40, 3, sparse=True, dtype="float64", seed=seed)
        return lf.Sequential(table, network(seed))

    compare(data={"tokens": True, "weights": 1}, build=build)


def an_encoder_and_decoder():
    def build(seed):
        options = {"dtype": "float64", "seed": seed}
        return lf.Seq2Seq(lf.GRU(3, 4, **options), lf.GRU(4, 4, **options), 2, seed=seed)

    compare(data={"labels": True, "weights": 1}, build=build, loss="cross_entropy")


def fit(model=None, **options):
    """Uses all that has a state. Returns the weights, and the history without its times."""
    model = model or network(dropout=0.3)
    settings = shard(RANK, (10, 5, 7)[RANK]) | {
        "optimizer": lf.Adam(model, 0.05), "batch_size": BATCH, "epochs": 3, "seed": 0,
        "progress": False, "comm": WORLD,
    }  # fmt: skip
    history = lf.fit(model, **settings | options)
    del history["seconds"]
    return model.parameters(), history


class At(lf.Callback):
    """Does something to the run on the last rank, when `hook` is called for the `count`th time."""

    is_saved = False

    def __init__(self, hook, action, count=1):
        def call(run, *_):
            self.count -= 1
            if not self.count and run.rank == LAST:
                action(run)

        self.count = count
        setattr(self, hook, call)


def crash(run=None):
    raise OSError("the disk is on fire")


def one_all_reduce_for_each_update():
    calls = []

    class Counting(MPI.Intracomm):
        def Idup(self):
            copy, request = super().Idup()
            request.Wait()
            return Counting(copy), request

        def Allreduce(self, *arguments):
            calls.append("reduce")
            super().Allreduce(*arguments)

        def allgather(self, value):
            calls.append("gather")
            return super().allgather(value)

    class Marks(lf.Callback):
        def on_update(self, run, loss):
            calls.append("update")

    fit(comm=Counting(WORLD), callbacks=[Marks()], epochs=1)
    first = calls.index("reduce")
    assert calls[first : first + 10] == ["reduce", "update"] * 4 + ["reduce", "gather"]


def monitors_follow_the_mean_of_the_ranks_figures():
    def score(run, logs):
        logs["score"] = [3, 2, 4, 4, 0][run.epoch] + (RANK - LAST / 2) * 10 * run.epoch

    monitors = lf.ReduceOnPlateau(1, monitor="score"), lf.EarlyStopping(2, monitor="score")
    only_here = [lambda run, logs: logs.update(own=7)] if RANK == LAST else []
    validation = shard(9, 4)
    model = network(dropout=0.3)
    result = fit(
        model, callbacks=[score, *only_here, *monitors], epochs=5,
        validation_data=validation if RANK == LAST else None,
    )  # fmt: skip
    assert_same_on_all(result)
    history = result[1]
    assert (history["score"], history["own"]) == ([3, 2, 4, 4], [7] * 4)
    assert history["lr"] == [0.05, 0.05, 0.05, 0.025]
    assert history["val_loss"][1] == pytest.approx(lf.evaluate(model, **validation))


def one_rank_stops_all():
    for hook, count, updates, epochs in (
        ("on_update", 2, 2, 1), ("on_update", 4, 4, 1), ("on_epoch_start", 2, 4, 1),
        ("on_epoch_end", 2, 8, 2), ("on_start", 1, 0, 0),
    ):  # fmt: skip
        model = network()
        optimizer = lf.Adam(model)
        history = lf.fit(
            model, **shard(RANK, 10, ragged=False), batch_size=BATCH, optimizer=optimizer, epochs=3,
            callbacks=[At(hook, lambda run: run.stop(), count)], progress=False, comm=WORLD,
        )  # fmt: skip
        assert (optimizer.steps, len(history.get("loss", ()))) == (updates, epochs), hook
        assert_same_on_all(model.parameters(), history)


def dropout_differs_between_ranks():
    seen = []

    def loss(outputs, targets):
        seen.append(outputs.tobytes())
        return lf.losses.mse(outputs, targets)

    fit(**shard(0, BATCH, ragged=False), loss=loss, shuffle=False, epochs=1)
    assert len(set(WORLD.allgather(seen[0]))) == WORLD.size


def evaluate_covers_all_shards():
    shards = [shard(rank, (4, 0, 7)[rank], weights=1) for rank in range(WORLD.size)]
    found = lf.evaluate(network(), **shards[RANK], comm=WORLD)
    assert found == pytest.approx(lf.evaluate(network(), joined(shards)), rel=1e-12)


def rank_0_alone_prints_and_writes():
    path = Path(f"rank {RANK}.checkpoint")
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        fit(progress=True, checkpoint_path=path)
    assert bool(printed.getvalue()) == path.exists() == (RANK == 0)


def ranks_share_the_cores():
    before, during = lf.get_num_threads(), []
    fit(callbacks=[lambda run, logs: during.append(lf.get_num_threads())], epochs=1)
    assert during[0] == min(before, max(default_thread_count() // WORLD.size, 1))
    assert lf.get_num_threads() == before


def assert_all_raise(kind, message, **options):
    """The last rank raises its own error, and the others one that quotes it."""
    with pytest.raises(kind if RANK == LAST else RuntimeError, match=message) as caught:
        fit(**options)
    assert RANK == LAST or f"rank {LAST} failed with {kind.__name__}" in str(caught.value)


def an_error_in_a_callback_reaches_all():
    for hook in "on_start", "on_epoch_start", "on_update", "on_epoch_end", "on_end":
        assert_all_raise(OSError, "on fire", callbacks=[At(hook, crash)])
    assert_all_raise(OSError, "on fire", callbacks=[At("on_update", crash, 4)])
    assert_all_raise(
        SystemExit, "enough", callbacks=[At("on_update", lambda _: sys.exit("enough"))]
    )


def an_error_in_the_data_or_arguments_reaches_all():
    data = shard(RANK, 9, ragged=False)
    if RANK == LAST:
        data["x"][7][2, 1] = np.nan
    assert_all_raise(FloatingPointError, "x has nan in sample 7 at step 2", **data)
    assert_all_raise(FloatingPointError, "validation_data's x has nan", validation_data=data)
    assert_all_raise(ValueError, "batch_size", batch_size=-1 if RANK == LAST else 2)

    def batches():
        yield from joined([shard(RANK, 6)])
        if RANK == LAST:
            crash()

    assert_all_raise(OSError, "on fire", x=batches, y=None, batch_size=None)
    with pytest.raises(ValueError, match="no target that counts"):
        fit(x=[], y=[])


def ranks_that_disagree_are_refused():
    def halve_the_rate(run):
        run.optimizer.lr_scale = 0.5

    def start_afresh(run):
        run.model.load_parameters(network(1).parameters())

    model = network(dropout=0.3)
    for name, options in {
        "model": {"model": network(hidden=5)},
        "lr": {"model": model, "optimizer": lf.Adam(model, 0.1)},
        "loss": {"loss": "mae"},
        "epochs": {"epochs": 2},
        "frozen": {"frozen": [0]},
        "truncate": {"truncate": 2},
        "callbacks": {"callbacks": [lf.EarlyStopping()]},
        "use of checkpoint_path": {"checkpoint_path": "unused"},
        "lr, .* a callback": {"callbacks": [At("on_update", halve_the_rate)]},
        "weights, .* a callback": {"callbacks": [At("on_end", start_afresh)]},
    }.items():
        with pytest.raises(ValueError, match=f"all ranks must have the same {name}"):
            fit(**options if RANK == LAST else {})


def resumable(path, *callbacks, **options):
    monitors = lf.ReduceOnPlateau(1, min_delta=9), lf.EarlyStopping(2, min_delta=9)
    return fit(
        **shard(RANK, (7, 4, 2)[RANK], weights=1) | options, truncate=4, stateful=True, epochs=4,
        callbacks=[*callbacks, *monitors], checkpoint_path=path, checkpoint_every=path and 1,
    )  # fmt: skip


def a_job_that_fails_after_every_update_ends_as_if_it_never_had():
    failures, result = 0, None
    while result is None:
        try:
            result = resumable("often", At("on_update", crash, 2))
        except (OSError, RuntimeError):
            failures += 1
            assert failures < 99
    assert failures > 6
    np.testing.assert_equal(result, resumable(None))


def the_checkpoint_of_another_job_is_refused():
    resumable("other")
    other_data = shard(9, 4) if RANK == LAST else {}
    with pytest.raises((ValueError, RuntimeError), match="cannot resume from other"):
        resumable("other", **other_data)
    with pytest.raises(ValueError, match=f"number of ranks is {WORLD.size}, and this run's is 1"):
        resumable("other", comm=MPI.COMM_SELF)


def no_call_carries_more_than_a_piece():
    limit, calls = 512, set()

    class Bounded(MPI.Intracomm):
        def Idup(self):
            copy, request = super().Idup()
            request.Wait()
            return Bounded(copy), request

        def Allreduce(self, source, buffer):
            calls.add(("reduce", buffer.nbytes))
            super().Allreduce(source, buffer)

        def Bcast(self, buffer, root):
            calls.add((f"broadcast from {root}", buffer.nbytes))
            super().Bcast(buffer, root)

        def allgather(self, value):
            if isinstance(value[0], bytes):
                calls.add(("gather", len(value[0]) * self.size))
            return super().allgather(value)

    def in_pieces(*callbacks):
        # Only rank 0 has the right weights to start from.
        model = network(RANK, dropout=0.3)
        return resumable("pieces", *callbacks, model=model, comm=Bounded(WORLD))

    expected = resumable(None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mpi, "PIECE_BYTES", limit)
        with pytest.raises((OSError, RuntimeError), match="on fire"):
            in_pieces(At("on_update", crash, 3))
        np.testing.assert_equal(in_pieces(), expected)
        if RANK == LAST:
            patch.setattr(mpi, "bytearray", crash, raising=False)
        with pytest.raises((OSError, RuntimeError), match="on fire"):
            in_pieces()
    assert max(size for _, size in calls) == limit
    assert calls >= {(name, limit) for name in ("reduce", "broadcast from 0", "broadcast from 1")}


def one_rank_is_a_plain_fit():
    np.testing.assert_equal(fit(comm=MPI.COMM_SELF), fit(comm=None))
    with pytest.raises(TypeError, match="comm must be a communicator"):
        fit(comm=2)


IN_ONE_JOB = [
    even_shards, uneven_ragged_shards, a_rank_without_data, ready_made_batches,
    sample_weights_of_any_scale, truncated_windows, stateful_batches,
    frozen_layers_and_other_layouts, a_crf, a_sparse_embedding, an_encoder_and_decoder,
    one_all_reduce_for_each_update,
    monitors_follow_the_mean_of_the_ranks_figures, one_rank_stops_all,
    dropout_differs_between_ranks, evaluate_covers_all_shards, rank_0_alone_prints_and_writes,
    ranks_share_the_cores, an_error_in_a_callback_reaches_all,
    an_error_in_the_data_or_arguments_reaches_all, ranks_that_disagree_are_refused,
    a_job_that_fails_after_every_update_ends_as_if_it_never_had,
    the_checkpoint_of_another_job_is_refused, no_call_carries_more_than_a_piece,
    one_rank_is_a_plain_fit,
]  # fmt: skip


def all_that_end_well():
    for scenario in IN_ONE_JOB:
        scenario()


def die_of_an_error_in_fit():
    fit(callbacks=[At("on_update", crash)])


def die_of_an_error_before_fit():
    if RANK == LAST:
        crash()
    fit()


def average_running_statistics():
    model, x = lf.BatchNorm(2, momentum=1, dtype="float64"), np.full((4, 2), float(RANK))
    history = lf.fit(model, x, x, metrics=["mae"], progress=False, comm=WORLD)
    np.testing.assert_allclose(model.parameters()["running_mean"], LAST / 2)
    np.testing.assert_allclose(history["mae"], LAST / 2)


def die_while_the_others_wait_elsewhere():
    mpi.FAILURE_SECONDS = 0.2
    fit(callbacks=[At("on_epoch_end", crash), lambda run, logs: WORLD.Barrier()])


def leave_without_calling_fit():
    mpi.ARRIVAL_SECONDS = 0.2
    if RANK != LAST:
        fit()


def die_of_a_kill():
    resumable("killed", At("on_update", lambda _: os.kill(os.getpid(), signal.SIGKILL), 6))


def resume_after_the_kill():
    updates = []
    assert Path("killed").exists()
    result = resumable("killed", At("on_update", lambda run: updates.append(run.updates)))
    assert RANK != LAST or updates[0] in (5, 6)
    np.testing.assert_equal(result, resumable(None))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
