"""The models that the contract suite runs over.

Each is a function `make(library, **options)`, where the library is lstmfast or the reference, and
the options (dtype, backend, dropout, layout) go to the layers that take them.
"""

import reference_steps
from support import generator


def recurrent(kind, *sizes, **fixed):
    def make(library, **options):
        return getattr(library, kind)(*sizes, **fixed, **options)

    make.label = "-".join([kind, *map(str, sizes), *(f"{k}={v}" for k, v in fixed.items())])
    return make


# One for each distinct way through the engine: the number of gates and of phases, and row norms.
CELLS = {
    "lstm": ("LSTM", {}),
    "lstm-no-forget": ("LSTM", {"forget_gate": False}),
    "lstm-coupled": ("LSTM", {"forget_gate": "coupled"}),
    "lstm-diagonal": ("LSTM", {"peephole": "diagonal"}),
    "lstm-full": ("LSTM", {"peephole": "full"}),
    "lstm-norm": ("LSTM", {"layer_norm": True}),
    "lstm-recurrent-norm": ("LSTM", {"layer_norm": "recurrent"}),
    "lstm-projected": ("LSTM", {"proj_size": True}),
    "lstm-everything": (
        "LSTM",
        {"proj_size": True, "peephole": "full", "layer_norm": True, "cell_clip": 0.9},
    ),
    "gru": ("GRU", {}),
    "gru-reset-before": ("GRU", {"reset_after": False}),
    "rnn": ("RNN", {}),
    "rnn-relu": ("RNN", {"nonlinearity": "relu"}),
}


def cell(name, input_size=3, hidden_size=7, num_layers=1, **shared):
    kind, options = CELLS[name]
    if options.get("proj_size"):
        options = options | {"proj_size": max(hidden_size * 2 // 3, 1)}
    return recurrent(kind, input_size, hidden_size, num_layers, **options, **shared)


ACTIVATIONS = [
    "sigmoid",
    "tanh",
    "relu",
    "linear",
    "softsign",
    "hard_sigmoid",
    ("hard_sigmoid", 0.7),
    ("hard_sigmoid", 1 / 6, 0.4),
    ("leaky_relu", 0.1),
    ("linear", 0.6, 0.1),
    ("scaled_tanh", 1.7, 2 / 3),
]
LAYER_ACTIVATIONS = ["elu", ("elu", 0.4), "selu", "gelu", "gelu_tanh", "silu", "softplus"]
BOUNDED_GATES = ["sigmoid", "hard_sigmoid", ("hard_sigmoid", 0.7), "softsign"]
PEEPHOLE_GATES = ["i", "f", "o", "if", "io", "fo", "ifo"]


def _each_option_alone():
    shared = [
        {"bias": False},
        {"reverse": True},
        {"bidirectional": True},
        {"return_sequences": False},
        {"gate_clip": 0.6},
    ]
    own = {
        "LSTM": [
            {"cell_clip": 0.3},
            *(
                {"peephole": kind, "peephole_gates": gates}
                for kind in ("diagonal", "full")
                for gates in PEEPHOLE_GATES
            ),
            *(
                {slot: spec}
                for slot in ("gate_activation", "activation", "output_activation")
                for spec in ACTIVATIONS
            ),
        ],
        "GRU": [
            {slot: spec, "reset_after": after}
            for after in (True, False)
            for slot in ("gate_activation", "activation")
            for spec in ACTIVATIONS
        ],
        "RNN": [{"nonlinearity": spec} for spec in ACTIVATIONS],
    }
    for name in CELLS:
        yield from (cell(name, **options) for options in [{}, *shared])
    for kind, choices in own.items():
        yield from (recurrent(kind, 3, 5, **options) for options in choices)


def random_combination(seed):
    """A recurrent layer with every option drawn at random."""
    rng = generator("combination", seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    kind = pick("LSTM", "LSTM", "LSTM", "GRU", "GRU", "RNN")
    hidden = pick(5, 7, 8, 11, 16, 17, 29)
    options = {
        "bias": pick(True, True, False),
        "return_sequences": pick(True, True, True, False),
        "gate_clip": pick(None, None, 0.8),
        **pick({}, {"reverse": True}, {"bidirectional": True}),
    }
    if kind == "RNN":
        options["nonlinearity"] = pick("tanh", "relu")
    elif pick(True, False):
        options |= {"gate_activation": pick(*BOUNDED_GATES), "activation": pick(*ACTIVATIONS)}
    if kind == "GRU":
        options["reset_after"] = pick(True, False)
    if kind == "LSTM":
        options |= {
            "forget_gate": pick(True, True, False, "coupled"),
            "layer_norm": pick(False, False, True, "recurrent"),
            "proj_size": pick(0, 0, hidden - 2),
            "cell_clip": pick(None, None, 0.7),
            "output_activation": pick(None, None, None, "softsign", "linear"),
            "peephole": pick(None, "diagonal", "full"),
        }
        if options["peephole"]:
            usable = [g for g in PEEPHOLE_GATES if options["forget_gate"] is True or "f" not in g]
            options["peephole_gates"] = pick("ifo", pick(*usable))
    return recurrent(kind, pick(2, 3, 8, 13), hidden, pick(1, 2, 3), **options)


SINGLE_OPTIONS = list({make.label: make for make in _each_option_alone()}.values())
COMBINATIONS = [random_combination(seed) for seed in range(60)]


def model(*layers):
    """A Sequential of (class name, arguments, keywords) entries, or the layer if there is one."""

    def make(library, **options):
        def taken_by(kind):
            if kind in ("LSTM", "GRU", "RNN"):
                return options
            names = dict.fromkeys(["Dense", "Conv1D"], ("dtype", "backend"))
            names |= dict.fromkeys(["Embedding", "LayerNorm", "BatchNorm"], ("dtype",))
            return {name: options[name] for name in names.get(kind, ()) if name in options}

        built = [
            (getattr(library, kind, None) or getattr(reference_steps, kind))(
                *arguments, **keywords, **taken_by(kind)
            )
            for kind, arguments, keywords in layers
        ]
        return library.Sequential(*built) if len(built) > 1 else built[0]

    make.label = "+".join(
        "-".join([kind, *map(str, arguments), *map(named, keywords.items())])
        for kind, arguments, keywords in layers
    )
    return make


def named(keyword):
    return keyword[0] if isinstance(keyword[1], bool) else "{}={}".format(*keyword)


def part(kind, *arguments, **keywords):
    return kind, arguments, keywords


POOLS = ("LastPool", "MeanPool", "MaxPool")
PLAIN_LAYERS = [
    model(part("Dense", 5, 3)),
    model(part("Dense", 1, 1)),
    model(part("Dense", 17, 67, bias=False)),
    model(part("Embedding", 4, 9)),
    *(model(part("Activation", spec)) for spec in ACTIVATIONS),
    *(model(part("Activation", spec)) for spec in LAYER_ACTIVATIONS),
    model(part("LayerNorm", 11, eps=1e-3)),
    model(part("LayerNorm", 16, scale=False, bias=False)),
    *(model(part(pool)) for pool in POOLS),
]
MODELS = [
    model(part("Embedding", 11, 4), part("LSTM", 4, 9, 2), part("Dense", 9, 11)),
    model(part("Dense", 3, 4), part("Activation", "sigmoid"), part("GRU", 4, 5), part("RNN", 5, 2)),
    model(part("LSTM", 3, 9, bidirectional=True), part("GRU", 18, 4, reverse=True)),
    model(part("GRU", 3, 5, bidirectional=True, return_sequences=False), part("Dense", 10, 2)),
    model(part("RNN", 3, 5, reverse=True), part("LastPool")),
    model(part("GRU", 3, 4, bidirectional=True), part("Activation", "tanh"), part("LastPool")),
    *(
        model(
            part("Embedding", 7, 3),
            part("LSTM", 3, 6, bidirectional=True, proj_size=4),
            part(pool),
            part("Dense", 8, 3),
            part("Activation", "softsign"),
        )
        for pool in POOLS
    ),
]

# Each gives as many steps as it takes, so it also takes resets and truncation.
CAUSAL_WINDOWS = [
    model(part("Conv1D", 3, 5, 3, padding="causal")),
    model(part("Conv1D", 9, 2, 3, dilation=7, padding="causal", bias=False)),
    model(part("Conv1D", 11, 11, 4, groups=11, dilation=2, padding="causal")),
    model(part("Conv1D", 4, 12, 2, groups=4, padding="causal")),
    model(part("Conv1D", 10, 14, 2, groups=2, padding="causal")),
    model(
        part("Embedding", 7, 4),
        part("Conv1D", 4, 6, 2, padding="causal"),
        part("Activation", "gelu"),
        part("GRU", 6, 5),
        part("LayerNorm", 5),
        part("Conv1D", 5, 3, 3, padding="causal"),
    ),
]
SAME_WINDOWS = [
    *CAUSAL_WINDOWS,
    model(part("Conv1D", 3, 5, 1)),
    model(part("Conv1D", 1, 9, 4, padding="same")),
    model(part("Conv1D", 6, 9, 3, groups=3, dilation=2, padding=2)),
    model(part("Conv1D", 8, 8, 5, groups=8, padding="same", bias=False)),
    model(part("MaxPool1D", 3, stride=1, padding="same")),
    model(part("AveragePool1D", 4, stride=1, padding="causal")),
    model(part("Conv1D", 2, 9, 3, padding="same"), part("LSTM", 9, 4, reverse=True)),
]
OTHER_WINDOWS = [
    model(part("Conv1D", 3, 5, 3)),
    model(part("Conv1D", 3, 5, 1, stride=2)),
    model(part("Conv1D", 3, 6, 1, groups=3, stride=2)),
    model(part("Conv1D", 3, 17, 2, stride=3, padding=(3, 1))),
    model(part("Conv1D", 5, 4, 4, stride=3, padding="same")),
    model(part("Conv1D", 2, 4, 3, stride=2, dilation=2, padding="causal")),
    model(part("Conv1D", 19, 19, 3, groups=19, stride=2)),
    *(
        model(part("Dense", 2, 11), part(pool, size, **options))
        for pool in ("MaxPool1D", "AveragePool1D")
        for size, options in [(2, {}), (3, {"stride": 2, "padding": "same"}), (2, {"stride": 3})]
    ),
    model(part("Dense", 2, 3), part("MaxPool1D", 3, padding=(2, 1))),
    model(part("Upsample1D", 3)),
    model(part("Pad1D", 2, 3)),
    model(part("Crop1D", 2, 1)),
    model(part("Reshape", (-1, 12), input_size=6)),
    model(part("Reshape", (-1, 4), input_size=6)),
    model(part("BatchNorm", 11, frozen=True, eps=0.01), part("MaxPool1D"), part("MeanPool")),
    model(
        part("Conv1D", 3, 8, 3),
        part("Activation", "silu"),
        part("MaxPool1D"),
        part("LSTM", 8, 5, bidirectional=True),
        part("Upsample1D"),
        part("Conv1D", 10, 2, 2, padding="causal"),
    ),
    *(
        model(part("LSTM", 3, 5, return_sequences=False), decoder, part("GRU", size, 4))
        for decoder, size in [(part("Repeat"), 5), (part("Repeat", 3), 5)]
    ),
    model(
        part("GRU", 2, 6, return_sequences=False),
        part("Reshape", (3, 2)),
        part("RNN", 2, 4),
        part("Reshape", (2, 6)),
        part("Reshape", (12,)),
        part("Dense", 12, 2),
    ),
]


def label(make):
    return make.label.replace(" ", "")
