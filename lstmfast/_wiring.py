"""Refuses programs that the time loop would run, or differentiate, wrongly."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias


class Declared(NamedTuple):
    """A field. Its kind is the method of `Program` that declared it, or one of `GIVEN`."""

    kind: str
    units: int
    gates: int
    kept: bool


class Operation(NamedTuple):
    """Phase -1 has the input's products. Within a phase, operations run in the order of `rank`."""

    phase: int
    rank: int
    name: str
    operands: tuple[int, ...]
    variant: int = 0
    gate: Any = None
    activation: Any = None


Fields: TypeAlias = Sequence[Declared]
# Each operand that is present, and its role.
Uses: TypeAlias = list[tuple[int, str]]
Steps: TypeAlias = list[tuple[Operation, Uses]]
# A name, a first row, gates, units and a depth.
Parameters: TypeAlias = Iterable[tuple[str, int, int, int, int]]

INPUTS = ("input", "tokens")
GIVEN = (*INPUTS, "previous", "resets", "dropout_mask", "noise", "vector")
WITHOUT_GRADIENT = ("tokens", "note", "resets", "dropout_mask", "noise")
PRODUCT, WHOLE_ROWS, OWN_UNITS = range(3)

# What each equation of include/cells does with each of its operands:
#   adds      reads it, and backward adds to its gradient
#   sets      reads it, and backward overwrites its gradient
#   gates     works on it in place, and shares its gradient with the other equations that do so
#   writes    writes it
#   onto      adds to it
#   notes     writes it for its own backward
#   constant  reads it, and gives it no gradient
#   vector    reads a parameter
# Backward reads those that are "kept", and those that are "optional" may be absent.
USES: dict[str, tuple[str, ...]] = {
    "activation": ("sets", "writes kept"),
    "gru_gates": ("gates kept", "gates optional"),
    "gru_output": ("gates kept", "adds kept", "writes", "notes kept", "gates", "vector optional"),
    "gru_reset": ("gates kept", "adds kept", "writes"),
    "layer_norm": ("sets kept", "writes", "vector", "vector optional"),
    "lstm_cell": ("gates kept", "adds kept", "writes kept"),
    "lstm_output": ("gates kept", "adds kept", "writes"),
    "mask": ("adds", "constant kept", "writes"),
    "peephole": ("gates", "adds kept", "vector"),
    "reset": ("adds", "constant kept", "writes"),
    "zoneout": ("adds", "adds", "writes", "constant kept optional"),
}
READ_WHOLE_ROWS = {"layer_norm"}
# Equations that each write a part of the gates' gradient, and the counts of gates that they take.
TOGETHER: dict[tuple[str, ...], tuple[int, ...]] = {
    ("lstm_cell", "lstm_output"): (3, 4),
    ("gru_gates", "gru_output"): (3,),
    ("gru_gates", "gru_reset", "gru_output"): (2,),
}
# The variants of include/cells/layer_norm.h.
ADDS_TO_OUT, ADDS_TO_GRADIENT = 1, 2


def require(condition: object, problem: str, *details: object) -> None:
    if not condition:
        raise ValueError("the cell is wired wrongly: " + problem.format(*details))


def roles_of(operation: Operation) -> list[str]:
    """The words of `USES` for each operand, in the variant that this operation is."""
    name, operands = operation.name, operation.operands + (0,) * 5
    if operation.rank == PRODUCT:
        _, target, start = operation.operands
        return ["adds kept", "onto" if start == target else "writes", "vector optional"]
    require(name in USES, "say what {} does with its operands in USES of _wiring.py", name)
    roles = list(USES[name])
    if name == "layer_norm":
        roles[0] = "adds kept" if operation.variant & ADDS_TO_GRADIENT else roles[0]
        roles[1] = "onto" if operation.variant & ADDS_TO_OUT else roles[1]
    elif name == "gru_output" and not operands[4]:
        roles[3:] = ["gates kept"]
    elif name == "peephole" and not operands[2]:
        roles[1:] = ["adds", "vector optional"]
    elif name == "activation" and operation.activation[0] == "sigmoid":
        roles[0] = "sets kept"
    return roles


def uses_of(operation: Operation, fields: Fields) -> Uses:
    """Each operand that is present, with its role, once it has the kind that the role needs."""
    name, operands, roles = operation.name, list(operation.operands), roles_of(operation)
    if operation.rank == PRODUCT and operands[2] == operands[1]:
        del operands[2]
    require(not any(operands[len(roles) :]), "{} takes {} operands", name, len(roles))
    uses = []
    for position, (words, index) in enumerate(zip(roles, operands + [0] * 5, strict=False)):
        role, field = words.split()[0], fields[index]
        if not index:
            require("optional" in words, "{} lacks operand {}", name, position)
            continue
        require(
            (role == "vector") == (field.kind == "vector"),
            "operand {} of {} {} be a vector",
            position,
            name,
            "must" if role == "vector" else "cannot",
        )
        require(
            field.kept or "kept" not in words,
            "the backward of {} reads field {}, so declare it with kept=True",
            name,
            index,
        )
        uses.append((index, role))
    require(len(dict(uses)) == len(uses), "{} has one field as two operands", name)
    return uses


def check_place(operation: Operation, fields: Fields, widths: dict[int, int]) -> None:
    """The operation is in a phase that can run it, on fields of that phase's width."""
    name, operands = operation.name, [index for index in operation.operands if index]
    is_product = operation.rank == PRODUCT
    if operation.phase < 0:
        require(is_product, "{} comes before the first phase, where only products run", name)
    require(
        is_product or (name in READ_WHOLE_ROWS) == (operation.rank == WHOLE_ROWS),
        "{} needs whole_rows={}",
        name,
        name in READ_WHOLE_ROWS,
    )
    if is_product:
        source = fields[operands.pop(0)]
        require(source.gates == 1, "{} reads a field of several gates", name)
        require(
            (operation.phase < 0) == (source.kind in INPUTS),
            "{}: the input's products, and no others, come before the first phase",
            name,
        )
    elif name == "reset":
        del operands[1]
    width = widths.setdefault(operation.phase, fields[operands[0]].units)
    for index in operands:
        require(
            fields[index].units == width,
            "{} has field {} of {} units in a phase of {}",
            name,
            index,
            fields[index].units,
            width,
        )


def check_gates(operation: Operation, uses: Uses, fields: Fields) -> None:
    name = operation.name
    if operation.rank == PRODUCT or name == "layer_norm":
        shapes = {fields[index].gates for index, _ in uses[operation.rank == PRODUCT :]}
        require(len(shapes) == 1, "the operands of {} differ in their gates", name)
        return
    for index, role in uses:
        require(role == "gates" or fields[index].gates == 1, "{} takes one gate in {}", name, index)
    require(
        name != "peephole" or 0 <= operation.variant < fields[uses[0][0]].gates,
        "peephole has no gate {}",
        operation.variant,
    )


def check_forward(steps: Steps, fields: Fields, output: int) -> None:
    """Each field is complete before it is read, and does not change afterwards."""
    writers: dict[int, Operation] = {}
    readers: set[int] = set()
    for operation, uses in steps:
        name = operation.name
        for position, (index, role) in enumerate(uses):
            writer, is_given = writers.get(index), fields[index].kind in GIVEN
            if role in ("writes", "notes", "onto", "gates"):
                require(not is_given, "{} writes to the {}", name, fields[index].kind)
                require(
                    index not in readers or role == "gates",
                    "{} changes field {} after it is read",
                    name,
                    index,
                )
            if role in ("writes", "notes"):
                require(writer is None, "{} overwrites field {}", name, index)
            else:
                require(is_given or writer, "{} reads field {} before it is written", name, index)
            if writer and position == 0 and operation.rank != OWN_UNITS:
                require(
                    writer.phase < operation.phase,
                    "{} reads whole rows of field {}, so it needs a later phase",
                    name,
                    index,
                )
            if role == "onto" and operation.rank == PRODUCT:
                require(writers[index].rank == PRODUCT, "{} adds to what an equation wrote", name)
            if role in ("writes", "notes", "onto"):
                writers[index] = operation
            else:
                readers.add(index)
    for index, field in enumerate(fields):
        if index == output or field.kind == "state":
            require(index in writers, "nothing writes field {}, an output or a state", index)
    require(fields[output].gates == 1, "the output has several gates")
    require(fields[output].kind not in WITHOUT_GRADIENT, "the output has no gradient")


def check_backward(steps: Steps, fields: Fields, output: int) -> None:
    """Each gradient has a value before it is added to or read, and no part of it is overwritten."""
    # These have a gradient from later steps, or from the caller.
    begun = {output} | {i for i, field in enumerate(fields) if field.kind in ("state", "previous")}
    ready = begun | {i for i, field in enumerate(fields) if field.kind == "value"}
    in_place: set[int] = set()
    for operation, uses in reversed(steps):
        name = operation.name
        for index, role in uses:
            kind = fields[index].kind
            if kind in INPUTS and operation.phase < 0:
                require(
                    index not in begun,
                    "an equation reads the input, whose gradient its "
                    "products overwrite: give it a product of the input",
                )
                ready.add(index)
            elif role in ("constant", "notes"):
                require(
                    kind in WITHOUT_GRADIENT,
                    "{} gives no gradient to field {}, which needs one",
                    name,
                    index,
                )
            elif role != "vector":
                require(
                    kind not in WITHOUT_GRADIENT,
                    "{} needs a gradient for field {}, which has none",
                    name,
                    index,
                )
                if role in ("sets", "gates"):
                    require(
                        index not in begun or (role == "gates" and index in in_place),
                        "{} overwrites the gradient of field {}, which is also used elsewhere",
                        name,
                        index,
                    )
                    in_place |= {index} if role == "gates" else set()
                elif role == "adds":
                    require(
                        index in ready and index not in in_place,
                        "{} adds to the gradient of field {}, which must be a value, not {}",
                        name,
                        index,
                        kind,
                    )
                else:
                    require(index in ready, "nothing reads field {}, which {} writes", index, name)
                ready.add(index)
                begun |= {index} if role in ("sets", "gates", "adds") else set()
    require(any(fields[index].kind in INPUTS for index in ready), "nothing reads the input")


def check_shared_gates(steps: Steps, fields: Fields) -> None:
    """Equations that share gates are all there, so that every gate gets its gradient."""
    users: dict[int, list[Operation]] = {}
    for operation, uses in steps:
        for index, role in uses:
            if role == "gates":
                users.setdefault(index, []).append(operation)
    known = {name for names in TOGETHER for name in names} | {"peephole"}
    for index, operations in users.items():
        names = tuple(operation.name for operation in operations if operation.name != "peephole")
        is_candidate = names == ("gru_output",) and operations[0].operands[0] != index
        if any(operation.name in known for operation in operations):
            require(
                fields[index].gates in ((1,) if is_candidate else TOGETHER.get(names, ())),
                "the {} gates of field {} go through {}, and must go through one of {}",
                fields[index].gates,
                index,
                names,
                list(TOGETHER),
            )
        # What a gate saves depends on its curve.
        curves = {operation.gate for operation in operations if operation.name != "peephole"}
        require(len(curves) <= 1, "the equations on field {} differ in their `gate`", index)
        # lstm_cell activates all the gates but the last, and lstm_output that one.
        activated = 0
        for operation in operations:
            if operation.name == "peephole":
                require(operation.variant >= activated, "a peephole comes after its gate's curve")
            else:
                activated = fields[index].gates - (operation.name == "lstm_cell")


def check_parameters(steps: Steps, parameters: Parameters) -> None:
    """Each row of a parameter has one use, since its gradient is written and not added."""
    ends: dict[str, int] = {}
    for name, first_row, gates, units, _ in sorted(parameters):
        # Every product with an integer matrix reads its scales, which have no gradient.
        if name.endswith("_column_scale"):
            continue
        require(first_row == ends.get(name, 0), "rows of {} are skipped or used twice", name)
        ends[name] = first_row + gates * units
    used = [index for _, uses in steps for index, role in uses if role == "vector"]
    require(len(set(used)) == len(used), "a vector is used twice")


def check_wiring(
    fields: Fields,
    phases: Sequence[int],
    operations: Iterable[Operation],
    parameters: Parameters,
    output: int,
) -> None:
    """`phases` has the units of each phase."""
    steps, widths = [], dict(enumerate(phases))
    for operation in sorted(operations, key=lambda operation: operation[:2]):
        uses = uses_of(operation, fields)
        check_place(operation, fields, widths)
        check_gates(operation, uses, fields)
        steps.append((operation, uses))
    check_forward(steps, fields, output)
    check_backward(steps, fields, output)
    check_shared_gates(steps, fields)
    check_parameters(steps, parameters)
