"""Export the benchmark's networks to ONNX and cache them: `python -m benchmarks.export [NAME...]`."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
import torch

from benchmarks.networks import Network, build
from benchmarks.suite import ALL_MODELS, MODELS, Case, cache_entry

OPSET = 18
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def export(network: Network, case: Case) -> None:
    """Write the case's three files. Each appears whole or not at all, and the model comes last."""
    case.folder.mkdir(parents=True, exist_ok=True)
    arguments = tuple(network.inputs.values())
    with tempfile.TemporaryDirectory(dir=case.folder, prefix=".partial-") as scratch, torch.no_grad():
        draft = Case(Path(scratch))
        np.savez(draft.inputs_path, allow_pickle=False, **{k: v.numpy() for k, v in network.inputs.items()})
        results = network.module(*arguments)
        results = results if isinstance(results, tuple) else (results,)
        expected = {name: x.numpy() for name, x in zip(network.outputs, results, strict=True)}
        np.savez(draft.expected_path, allow_pickle=False, **expected)
        torch.onnx.export(
            network.module,
            arguments,
            draft.model_path,
            input_names=list(network.inputs),
            output_names=list(network.outputs),
            dynamic_shapes=_dynamic_shapes(network),
            opset_version=OPSET,
            external_data=False,
            verbose=False,
        )
        os.replace(draft.inputs_path, case.inputs_path)
        os.replace(draft.expected_path, case.expected_path)
        os.replace(draft.model_path, case.model_path)


def _dynamic_shapes(network: Network) -> torch.export.ShapesCollection | None:
    shapes = torch.export.ShapesCollection()
    for name, axis in network.symbolic.items():
        shapes[network.inputs[name]] = {axis: torch.export.Dim.DYNAMIC}
    return shapes if network.symbolic else None


def fetch_piper(case: Case) -> None:
    """A published voice. Its expected outputs are ONNX Runtime's, with the noise turned off."""
    import onnxruntime  # type: ignore[import-untyped]

    published = huggingface_hub.hf_hub_download("rhasspy/piper-voices", PIPER_VOICE)
    phonemes = np.random.default_rng(0).integers(3, 100, (1, 100))
    inputs = {"input": phonemes, "input_lengths": np.array([100]), "scales": np.array([0, 1, 0], np.float32)}
    (audio,) = onnxruntime.InferenceSession(published).run(None, inputs)
    case.folder.mkdir(parents=True, exist_ok=True)
    np.savez(case.inputs_path, allow_pickle=False, **inputs)
    np.savez(case.expected_path, allow_pickle=False, output=audio)
    os.replace(shutil.copy(published, case.folder / ".partial"), case.model_path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--force", action="store_true", help="export again even if cached")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in ALL_MODELS]:
        parser.error(f"unknown model {', '.join(unknown)}; choose from {', '.join(ALL_MODELS)}")
    for name in options.names or MODELS:
        case = cache_entry(name)
        if options.force or not case.is_complete():
            print(f"exporting {name} to {case.folder}", flush=True)
            if name == "piper":
                fetch_piper(case)
            else:
                export(build(name), case)


if __name__ == "__main__":
    main()
