#!/usr/bin/env bash
# Uses the wheel, and the last commit by its git URL, each in an empty environment: first alone, and
# then with the extras that run a published model and forecast. Then it puts the wheel beside PyTorch
# and scikit-learn, so that one process holds three OpenMP runtimes.
source "$(dirname "$0")/distributions.sh"

# use ENVIRONMENT KIND
use() {
    "$1/bin/python" -I "$checkout/tools/use_installed.py" "$2"
    requirements onnx forecast > extras.txt
    quietly uv pip install --python "$1" --requirements extras.txt
    "$1/bin/python" -I "$checkout/tools/use_installed.py" "$2" extras
}

build_distributions
echo "== $(basename "$wheel")"
new_environment "$python" wheel "$wheel"
use wheel wheel

echo "== git+file://$checkout"
"$python" -m venv git
quietly git/bin/pip install --no-compile "git+file://$checkout"
use git source

echo "== beside PyTorch and scikit-learn"
requirements peers | grep '^torch\b' > neighbours.txt
# Through pip, as its settings are where a machine names its source of PyTorch's CPU build.
quietly "$toolbox/bin/pip" --python wheel install --no-compile --requirement neighbours.txt pytest
run_tests wheel tests/peers/test_neighbours.py
