"""lstmfast's benchmarks. Each command has a --help, and docs/benchmarks.md has the method."""

import argparse
import sys
from importlib import import_module

# Each command's module, which has a `main`, and its line of help.
COMMANDS = {
    "targets": ("targets", "the speed targets, on fresh shapes"),
    "wide": ("wide", "every feature through every interface, against the peers"),
    "race": ("race", "your own shapes, against the peers"),
    "published": ("speed.published", "whole ONNX files, against ONNX Runtime, OpenVINO and tract"),
    "costs": ("speed.costs", "what options, ragged batches, denormals and length cost"),
    "overheads": ("speed.overheads", "what a small call costs beyond its arithmetic"),
    "characters": ("speed.characters", "a character model's training, against PyTorch"),
    "planner": ("speed.planner", "the planner's choice beside each choice that can be forced"),
    "distributed": ("speed.distributed", "training on MPI ranks and on Dask workers"),
    "serving": ("serving.conditions", "latency with many callers, few calls or a busy machine"),
    "scaling": ("serving.scaling", "small calls from two threads, for free-threaded Python"),
    "startup": ("serving.startup", "the time to import, load and predict once"),
    "soak": ("serving.soak", "the example service's answers and memory over many requests"),
    "live": ("serving.live", "the example service's latency with real-time audio clients"),
    "accuracy": ("accuracy.estimators", "the estimators' scores on public data"),
    "ucr": ("accuracy.ucr", "the classifier's scores on the UCR archive"),
    "forecasts": ("accuracy.forecasts", "the forecaster's errors on public data"),
    "architectures": ("accuracy.architectures", "an LSTM, a GRU and a Transformer in equal time"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    # Only the chosen module is imported, since some load PyTorch. It parses the rest itself.
    chosen, sys.argv[1:] = parser.parse_known_args()
    import_module(f"bench.{COMMANDS[chosen.command][0]}").main()


if __name__ == "__main__":
    main()
