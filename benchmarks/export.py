"""Export the benchmark's networks to ONNX and cache them: `python -m benchmarks.export [NAME...]`."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.networks import Network, build
from benchmarks.suite import MODELS, Case, cache_entry

OPSET = 18


def export(network: Network, case: Case) -> None:
    """Write the case's three files. Each appears whole or not at all, and the model comes last."""
    case.folder.mkdir(parents=True, exist_ok=True)
    arguments = tuple(network.inputs.values())
    with tempfile.TemporaryDirectory(dir=case.folder, prefix=".partial-") as scratch, torch.no_grad():
        draft = Case(Path(scratch))
        np.savez(draft.inputs_path, allow_pickle=False, **{k: v.numpy() for k, v in network.inputs.items()})
        expected = {network.output: network.module(*arguments).numpy()}
        np.savez(draft.expected_path, allow_pickle=False, **expected)
        torch.onnx.export(
            network.module,
            arguments,
            draft.model_path,
            input_names=list(network.inputs),
            output_names=[network.output],
            opset_version=OPSET,
            external_data=False,
            verbose=False,
        )
        os.replace(draft.inputs_path, case.inputs_path)
        os.replace(draft.expected_path, case.expected_path)
        os.replace(draft.model_path, case.model_path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--force", action="store_true", help="export again even if cached")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in MODELS]:
        parser.error(f"unknown model {', '.join(unknown)}; choose from {', '.join(MODELS)}")
    for name in options.names or MODELS:
        case = cache_entry(name)
        if options.force or not case.is_complete():
            print(f"exporting {name} to {case.folder}", flush=True)
            export(build(name), case)


if __name__ == "__main__":
    main()
