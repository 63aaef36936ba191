"""Graphs for whole clips as streams, against ONNX Runtime on the whole clip."""

import ast
import copy
import itertools
import os
import pickle

import numpy as np
import pytest
from onnx_models import RandomModel, onnx, run
from support import assert_close, generator

import lstmfast as lf
from lstmfast.graph import tracing

pytestmark = pytest.mark.peer
numpy_helper = onnx.numpy_helper

EXAMPLES = int(os.environ.get("LSTMFAST_EXAMPLES", 60))
WEIGHTS = {
    "w1": (4, 4, 1), "w2": (4, 4, 2), "w3": (4, 4, 3), "w4": (4, 4, 4), "b": (4,), "d3": (4, 1, 3),
    "w33": (3, 1, 3, 3), "w11": (1, 3, 1, 1), "m": (4, 4), "table": (9, 4), "window": (4,),
    "gw": (1, 12, 4), "gr": (1, 12, 4), "gb": (1, 24), "lw": (1, 16, 4), "lr": (1, 16, 4),
    "bw": (2, 3, 1), "br": (2, 3, 1), "ww": (2, 6, 4), "wr": (2, 6, 2), "h0": (1, 1, 4),
    "wide": (64, 4, 1), "wider": (64, 64, 3), "narrow": (4, 64, 1),
}  # fmt: skip


def model_of(body, inputs="float[N, 4, T] x", outputs="float[] y"):
    """`body` is ONNX's text, with lists for constants. A node has its output's name."""
    lines, constants = [], {}
    for line in filter(None, map(str.strip, body.replace(";", "\n").split("\n"))):
        head, bracket, operands = line.rpartition("(")
        while bracket and "[" in operands:
            text = operands[operands.index("[") : operands.index("]") + 1]
            constants[name := f"c{len(constants)}"] = np.array(
                ast.literal_eval(text.replace("END", str(2**62)))
            )
            operands = operands.replace(text, name, 1)
        lines.append(head + bracket + operands)
    header = '<ir_version: 9, opset_import: ["" : 19]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {' '.join(lines)} }}")
    read = {name for node in model.graph.node for name in node.input}
    read |= {"m"} if "Loop" in body else set()
    read -= {entry.name for entry in model.graph.input}
    for name in sorted(read & WEIGHTS.keys()):
        shape = WEIGHTS[name]
        constants[name] = generator(name).normal(size=shape) / np.prod(shape[1:]) ** 0.5
    for name, array in constants.items():
        array = array.astype("f") if array.dtype.kind == "f" else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    for node in model.graph.node:
        node.name = next(filter(None, node.output))
    return model


def gru(x, y, more=""):
    """Over the last axis of (batch, 4, time)."""
    return f"""{y}1 = Transpose<perm=[2,0,1]>({x})
        {y}2 = GRU<hidden_size=4, linear_before_reset=1>({y}1, gw, gr, gb{more})
        {y}3 = Squeeze({y}2, [1]); {y} = Transpose<perm=[1,2,0]>({y}3);"""


LENGTH = """t = Shape<start=2>(x); n = Squeeze(t)
    zero = Constant<value_int=0>(); one = Constant<value_int=1>();"""
CAUSAL = {
    "no state": "y = Conv(x, w1, b)",
    "padded": "p = Pad(x, [0,0,2,0,0,0]); y = Conv(p, w3, b)",
    "dilated, with the end cut off": """c = Conv<pads=[6,6], dilations=[3]>(x, w3, b)
        s = Slice(c, [0], [-6], [2]); r = Tanh(s)
        e = Conv<pads=[2,0], group=4>(r, d3); y = Add(e, x)""",
    "a history longer than the clip": "y = Conv<pads=[300,0], dilations=[150]>(x, w3, b)",
    "wide enough for Winograd": """a = Conv(x, wide); c = Conv<pads=[2,0]>(a, wider)
        y = Conv(c, narrow)""",
    "padded once for several layers": """p = Pad(x, [0,0,4,0,0,0]); a = Conv(p, w3, b); r = Tanh(a)
        c = Conv(r, w3, b); s = Slice(r, [2], [END], [2]); y = Add(c, s)""",
    "padded with ones": "p = Pad(x, [0,0,2,0,0,0], [1.0]); y = Conv(p, w3)",
    "padded with the edge": """p = Pad<mode="edge">(x, [0,0,2,0,0,2]); c = Conv(p, w3)
        y = Slice(c, [0], [-2], [2])""",
    "padded afterwards": """c = Conv(x, w3, b); p = Pad(c, [0,0,2,0,0,0])
        y = Conv<pads=[1,0]>(p, w2)""",
    "a delay": "y = Pad(x, [0,0,3,0,0,-3])",
    "differences": """a = Slice(x, [2], [END], [2]); e = Slice(x, [0], [-2], [2]); d = Sub(a, e)
        f = Slice(x, [0], [2], [2]); y = Concat<axis=2>(f, d)""",
    "less the first step": "f = Slice(x, [0], [1], [2]); y = Sub(x, f)",
    "two dimensions": """u = Unsqueeze(x, [1]); v = Transpose<perm=[0,1,3,2]>(u)
        c = Conv<pads=[2,1,0,1]>(v, w33); e = Conv(c, w11); s = Squeeze(e, [1])
        y = Transpose<perm=[0,2,1]>(s)""",
    "pools": """a = AveragePool<kernel_shape=[4], pads=[3,0]>(x)
        y = MaxPool<kernel_shape=[3], pads=[2,0]>(a)""",
    "windows by a gather": LENGTH + """p = Pad(x, [0,0,2,0,0,0]); r = Range(zero, n, one)
        u = Unsqueeze(r, [1]); i = Add(u, [0,1,2]); g = Gather<axis=2>(p, i)
        y = ReduceMax<keepdims=0>(g, [3])""",
    "a cumulative norm": LENGTH + """s = CumSum(x, [2]); r = Range(zero, n, one); k = Add(r, one)
        f = Cast<to=1>(k); mean = Div(s, f); y = Sub(x, mean)""",
    "a count by a cumulative sum": """z = Shape(x); o = ConstantOfShape<value=float[1] {1}>(z)
        k = CumSum(o, [2]); r = Reciprocal(k); s = CumSum<exclusive=1>(x, [2]); y = Mul(s, r)""",
    "sums over features, and after a lag": """s = CumSum(x, [1]); c = Conv(s, w2, b)
        t = CumSum(c, [2]); p = Pad(t, [0,0,1,0,0,0]); y = Mul(p, [0.1])""",
    "positions": LENGTH + "r = Range(zero, n, one); f = Cast<to=1>(r); s = Sin(f); y = Add(x, s)",
    "a GRU": gru("x", "y"),
    "a moving average by a scan": """s = ReduceSum<keepdims=0>(x, [2]); z = Shape(s)
        h = ConstantOfShape(z); last, y = Scan<num_scan_inputs=1, scan_input_axes=[2],
        scan_output_axes=[2], body=step (a, v) => (next, out) { u = Add(a, v); next = Tanh(u)
        out = Identity(next) }>(h, x)""",
    "a loop over the steps": LENGTH + """s = ReduceSum<keepdims=0>(x, [2]); z = Shape(s)
        h = ConstantOfShape(z); last, e = Loop<body=step (int64 i, bool on, a) => (goes, next, out)
        { v = Gather<axis=2>(x, i); p = MatMul(a, m); q = Add(p, v); next = Tanh(q)
        goes = Identity(on); out = Identity(next) }>(n, , h); y = Transpose<perm=[1,2,0]>(e)""",
    "a learnt first state, and full lengths": """n = Shape<end=1>(x)
        z = Concat<axis=0>([1], n, [4])
        h = Expand(h0, z); t = Shape<start=2>(x); e = Expand(t, n); k = Cast<to=6>(e);"""
    + gru("x", "y", ", k, h"),
    "a GRU over padding": "p = Pad(x, [0,0,2,0,0,0]);" + gru("p", "g") + "y = Conv(g, w3)",
    "a GRU after a lag": "c = Conv(x, w4, b);" + gru("c", "g") + "y = Pad(g, [0,0,3,0,0,0])",
    "both ways over bands, with time in the batch": """a = Transpose<perm=[1,0,2]>(x)
        f = Reshape(a, [4,-1,1]); g = GRU<hidden_size=1, direction="bidirectional">(f, bw, br)
        s = ReduceSum(g, [1]); z = Shape(a); r = Reshape(s, z); e = Transpose<perm=[1,0,2]>(r);"""
    + gru("e", "y"),
    "attention within each step": """a = Transpose<perm=[0,2,1]>(x); q = Unsqueeze(a, [3])
        k = Unsqueeze(a, [2]); s = MatMul(q, k); p = Softmax(s); v = MatMul(p, q)
        e = Squeeze(v, [3]); n = LayerNormalization(e, b); y = Transpose<perm=[0,2,1]>(n)""",
    "a vector at each step": """z = Shape(x); u = Unsqueeze(b, [1]); e = Expand(u, z)
        a = Conv(e, w1)
        j = Concat<axis=1>(x, a); s = Slice(j, [2], [6], [1]); y = Conv<pads=[2,0]>(s, w3)""",
    "a transposed convolution": "c = ConvTranspose(x, w3, b); y = Slice(c, [0], [-2], [2])",
    "upsampling": """c = ConvTranspose<strides=[2]>(x, w3, b); s = Slice(c, [0], [-1], [2])
        y = Resize<mode="nearest", nearest_mode="floor",
            coordinate_transformation_mode="asymmetric">(s, , [1.,1.,3.])""",
}  # fmt: skip
STRIDED = {
    "down and up": (6, """a = Conv<pads=[2,0], strides=[2]>(x, w4, b)
        c = Conv<pads=[2,0], strides=[3]>(a, w3);""" + gru("c", "g") + """
        u = ConvTranspose<strides=[3]>(g, w3, b); s = Add(u, a)
        v = ConvTranspose<strides=[2]>(s, w4, b); y = Slice(v, [0], [-2], [2])"""),
    "stacked frames": (3, "r = Reshape(x, [0,4,-1,3]); y = ReduceSum<keepdims=0>(r, [3])"),
    "every other step": (2, "p = Pad(x, [0,0,1,0,0,0]); y = Slice(p, [0], [-1], [2], [2])"),
    "a short-time transform": (2, """s = ReduceSum<keepdims=0>(x, [1]); p = Pad(s, [0,2,0,0])
        u = Unsqueeze(p, [2]); two = Constant<value_int=2>(); f = STFT(u, two, window)
        e = ReduceSumSquare<keepdims=0>(f, [3]); y = Transpose<perm=[0,2,1]>(e)"""),
}  # fmt: skip
CASES = {name: (1, body) for name, body in CAUSAL.items()} | STRIDED
CHUNKS = (1, 1, 3, 0, 2, 66, 1, 4)
HOPS = sum(CHUNKS)


def clip(hop=1, batch=2, hops=HOPS):
    return generator("clip").normal(size=(batch, 4, hops * hop)).astype("f")


def in_chunks(advance, x, hop=1, axis=-1):
    pieces = np.split(x, np.cumsum(CHUNKS[:-1]) * hop, axis)
    return np.concatenate([*map(advance, pieces)], axis)


@pytest.mark.parametrize("name", CASES)
def test_any_mix_of_chunks_gives_the_outputs_of_the_clip(name):
    hop, body = CASES[name]
    model, x = model_of(body), clip(hop)
    graph, (expected,) = lf.from_onnx(model, time={"x": 2}), run(model, {"x": x})
    assert graph.inputs["x"].sized() == (1, 4, hop)
    assert_close(in_chunks(graph.stream().run, x, hop), expected, 2e-5)
    streams = [graph.stream() for _ in range(9)]
    rows = np.arange(9) % 2
    ys = [lf.step_many(streams, part[rows, None]) for part in np.split(x[..., : 8 * hop], 8, -1)]
    found = np.concatenate(ys, -1)[:, 0]
    assert_close(found, expected[rows, :, : found.shape[-1]], 2e-5)


@pytest.mark.parametrize("name", ["a history longer than the clip", "a cumulative norm", "pools"])
def test_a_file_for_one_length_streams_past_it(name):
    fixed, x = model_of(CAUSAL[name], "float[2, 4, 12] x"), clip(hops=400)
    found = lf.from_onnx(fixed, time={"x": -1}).stream().run(x)
    assert_close(found, run(model_of(CAUSAL[name]), {"x": x})[0], 2e-5)


def random_body(rng):
    """Branches of shifts, filters and sums. Most look ahead, or end up with another length."""
    lines, lengths = [], {"x": 0}
    for index in range(8):
        x, y = rng.choice([*lengths][-2:]), f"v{index}"
        a, b, size = *rng.integers(4, size=2), rng.integers(1, 5)
        other = rng.choice([name for name in lengths if lengths[name] == lengths[x]])
        choices = [
            (f"{y} = Pad({x}, [0,0,{a + 2},0,0,{b - 2}], [0.5])", a + b),
            (f'{y} = Pad<mode="edge">({x}, [0,0,{a},0,0,0])', a),
            (f"{y} = Slice({x}, [{a // 2}], [{-b or 'END'}], [2])", -(a // 2) - b),
            (f"{y} = Conv<pads=[{a},{b // 3}]>({x}, w{size}, b)", a + b // 3 - size + 1),
            (f"{y} = ConvTranspose<pads=[{a // 3},0]>({x}, w{size}, b)", size - 1 - a // 3),
            (f"{y}s = CumSum({x}, [2]); {y} = Mul({y}s, [0.1])", 0),
            (f"{y}t = Tanh({x}); {y} = Add({y}t, {other})", 0),
            (gru(x, f"{y}g") + f"{y} = Sub({y}g, {other})", 0),
        ]
        line, change = choices[rng.integers(len(choices))]
        lines.append(line)
        lengths[y] = lengths[x] + change
    extra = lengths[y]
    return ";".join([*lines, f"y = Pad({y}, [0,0,{max(-extra, 0)},0,0,{-max(extra, 0)}])"])


def test_a_random_graph_streams_rightly_or_depends_on_later_steps():
    x, streamed = clip(batch=1), 0
    for seed in range(EXAMPLES):
        model = model_of(body := random_body(generator("graph", seed)))
        (expected,) = run(model, {"x": x})
        try:
            graph = lf.from_onnx(model, time={"x": 2})
        except ValueError as error:
            change = abs(run(model, {"x": x[..., :30]})[0] - expected[..., :30]).max()
            # An edge can be repeated only if it comes with the first step of input.
            assert change > 1e-6 or "one step" in str(error), body
        else:
            assert_close(in_chunks(graph.stream().run, x), expected, 5e-5, body)
            streamed += 1
    assert streamed > 20


def test_a_random_file_along_any_axis_streams_rightly_or_is_refused():
    streamed = 0
    for seed in range(EXAMPLES // 2):
        drawn = RandomModel(seed)
        x, name = drawn.feeds["x"], drawn.outputs[-1]
        for axis in [axis for axis, size in enumerate(x.shape) if size > 1]:
            try:
                graph = lf.from_onnx(drawn.model, time={"x": axis}, outputs=[name])
            except ValueError as error:
                assert "cannot stream along time" in str(error) and "traced" not in str(error)
                continue
            stream, hop = graph.stream(), graph.inputs["x"].sized()[axis]
            ys = [stream.step(part) for part in np.split(x, x.shape[axis] // hop, axis)]
            (along,) = np.flatnonzero(np.not_equal(ys[0].shape, drawn.values[name].shape))
            assert_close(np.concatenate(ys, along), drawn.values[name], 1e-4, f"{seed}, {axis}")
            streamed += 1
    assert streamed > 10


REFUSED = {
    "bad = Conv<pads=[1,1]>(x, w3); y = Conv<pads=[2,0]>(bad, w3)": "looks ahead",
    "bad = Conv(x, w3); y = Relu(bad)": "looks ahead",
    "bad = Pad(x, [0,0,-2,0,0,2]); y = Conv<pads=[2,0]>(bad, w3)": "looks ahead",
    'bad = Pad<mode="reflect">(x, [0,0,2,0,0,0]); y = Conv(bad, w3)': "backwards",
    'bad = Pad<mode="wrap">(x, [0,0,1,0,0,0]); y = Conv(bad, w2)': "one step",
    "bad = ReduceMean(x, [2]); y = Sub(x, bad)": "pools",
    "bad = Softmax<axis=2>(x); y = Relu(bad)": "pools",
    "y = InstanceNormalization(x, b, b)": "pools",
    "a = Transpose<perm=[0,2,1]>(x); bad = MatMul(a, x); y = MatMul(x, bad)": "other steps",
    "y = CumSum<reverse=1>(x, [2])": "backwards",
    "y = Slice(x, [-1], [END], [2])": "one step",
    "y = Slice(x, [0], [100000], [2])": "steps where",
    "y = Slice(x, [-100000], [END], [2])": "looks ahead",
    "y = Conv<pads=[2,2]>(x, w3)": "steps where",
    "s = Slice(x, [0], [-1], [2]); y = Pad(s, [0,0,0,0,0,1])": "where the clip ends",
    "y = Concat<axis=2>(x, x)": "steps where",
    "t = Shape<start=2>(x); f = Cast<to=1>(t); y = Div(x, f)": "length of the clip",
    "y = Reshape(x, [0,4,2,-1])": "whole clip",
    """a = Transpose<perm=[2,0,1]>(x)
        y = GRU<hidden_size=2, direction="bidirectional">(a, ww, wr)""": "backwards",
    """a = Transpose<perm=[2,0,1]>(x); bad, h = GRU<hidden_size=4>(a, gw, gr)
        y = Add(bad, h)""": "final state",
    "y = Slice(x, [0], [1], [2])": "no time axis",
}


@pytest.mark.parametrize("body", REFUSED)
def test_a_graph_that_is_not_causal_is_refused_with_its_node(body):
    with pytest.raises(ValueError, match=REFUSED[body]) as caught:
        lf.from_onnx(model_of(body), time={"x": 2})
    assert f"node {'bad' if 'bad' in body else 'y'!r}" in str(caught.value)


LSTM = model_of(
    """e = Gather(table, ids); s = Add(e, speaker)
    o, hn, cn = LSTM<hidden_size=4>(s, lw, lr, , , h, c)
    y = Squeeze(o, [1]); z = Pad(ids, [1,0,-1,0])""",
    "int64[T, N] ids, float[N, 4] speaker, float[1, N, 4] h, float[1, N, 4] c",
    "float[T, N, 4] y, int64[T, N] z, float[1, N, 4] hn, float[1, N, 4] cn",
)


@pytest.mark.parametrize("state", [None, {"hn": "h", "cn": "c"}])
def test_other_inputs_hold_for_the_clip_and_a_file_may_have_states_of_its_own(state):
    rng = generator("tokens")
    h, c = rng.normal(size=(2, 1, 3, 4)).astype("f") * (state is None)
    feeds = {"ids": rng.integers(9, size=(11, 3)), "speaker": h[0] + 1, "h": h, "c": c}
    expected = dict(zip(["y", "z", "hn", "cn"], run(LSTM, feeds), strict=True))
    graph = lf.from_onnx(LSTM, time={"ids": 0}, state=state)
    stream, given = graph.stream(), {name: feeds[name] for name in graph.inputs}
    first = stream.run(given | {"ids": feeds["ids"][:4]})
    with pytest.raises(ValueError, match="9"):
        stream.run(given | {"ids": np.array([[0] * 3, [0] * 3, [9] * 3])})
    rest = stream.run(given | {"ids": feeds["ids"][4:]})
    found = rest | {name: np.concatenate([first[name], rest[name]]) for name in "yz"}
    assert_close(found, {name: expected[name] for name in graph.outputs}, 2e-5)
    assert len(graph.outputs) == 4 - len(state or ())


def test_an_empty_chunk_is_refused_where_an_output_is_a_final_state():
    stream = lf.from_onnx(LSTM, time={"ids": 0}).stream()
    h = np.zeros((1, 3, 4), "f")
    with pytest.raises(ValueError, match="at least one step, since the output 'hn'"):
        stream.run({"ids": np.zeros((0, 3), int), "speaker": h[0], "h": h, "c": h})


def test_its_state_is_ordinary_and_it_saves_copies_exports_and_quantizes(tmp_path):
    model, x = (
        model_of(CAUSAL["wide enough for Winograd"].replace("y =", "e =") + ";" + gru("e", "y")),
        clip(batch=1),
    )
    graph, (expected,) = lf.from_onnx(model, time={"x": 2}), run(model, {"x": x})
    lf.save(graph, path := tmp_path / "graph.safetensors")
    first, state = graph(x[..., :5], graph.stream().state)
    twins = [lf.load(path), copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))]
    for twin in [graph, *twins, lf.from_onnx(lf.to_onnx(graph))]:
        rest = twin.stream(state).copy().step(x[..., 5:])
        assert_close(np.concatenate([first, rest], -1), expected, 2e-5)
    lf.save(lf.quantize(graph, "int16"), path)
    assert any(array.dtype == np.int16 for array in lf.load(path).parameters().values())
    assert_close(in_chunks(lf.load(path).stream().run, x), expected, 2e-3)


def test_reset_starts_a_new_clip_and_new_weights_are_used():
    graph = lf.from_onnx(model_of(CAUSAL["padded once for several layers"]), time={"x": 2})
    stream, x = graph.stream(), clip(hops=4)
    first = stream.run(x)
    stream.reset()
    assert_close(stream.run(x), first, 0)
    graph.load_parameters({name: 0 * array for name, array in graph.parameters().items()})
    stream.reset()
    assert not stream.run(x).any()


def test_changing_lengths_need_only_a_few_plans(monkeypatch):
    planned, plan = [], tracing.plan
    monkeypatch.setattr(tracing, "plan", lambda *given: planned.append(0) or plan(*given))
    graph = lf.from_onnx(model_of(CAUSAL["padded"]), time={"x": 2})
    stream, x = graph.stream(), clip(hops=300)
    for length, call in itertools.product(range(1, 300), [stream.run, stream.step, graph]):
        call(x[..., :length])
    assert 9 < len(planned) <= 17
    for length in range(1, 100):
        lf.step_many([graph.stream() for _ in range(4)], np.stack([x[..., :length]] * 4))
    assert 17 < len(planned) <= 2 * 17


def test_wrong_axes_and_chunks_get_a_message():
    model = model_of("y = Add(x, other)", "float[1, 4, T] x, float[1, 4, T] other")
    for time, message in [
        ({"z": 2}, "among"), ({}, "among"), ({"x": 3}, "time.'x'."),
        ({"x": 2}, "also have 'other'"), ({"x": 0, "other": 0}, "needs state="),
    ]:  # fmt: skip
        with pytest.raises(ValueError, match=message):
            lf.from_onnx(model, time=time)
    for options in ({"time": {"x": "T"}}, {"state": {"y": ["x"]}}):
        with pytest.raises(TypeError, match="must map each"):
            lf.from_onnx(model, **options)
    stream = lf.from_onnx(model, time={"x": 2, "other": 2}).stream()
    with pytest.raises(ValueError, match="a call for each shape"):
        ragged = [clip(hops=2), clip(hops=3)]
        lf.step_many([stream, stream.copy()], {"x": ragged, "other": ragged})
    with pytest.raises(ValueError, match="equally many steps"):
        stream.run({"x": clip(1, 1, 3), "other": clip(1, 1, 1)})
    with pytest.raises(ValueError, match="a multiple of 3"):
        lf.from_onnx(model_of(STRIDED["stacked frames"][1]), time={"x": 2})(clip(hops=4))
