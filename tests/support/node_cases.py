"""The onnx package's node tests. Generating them is slow, so they are kept in pytest's cache folder."""

import os
import pickle
import warnings
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

FOLDER = Path(__file__).parents[2] / ".pytest_cache"


@dataclass(frozen=True)
class NodeCase:
    model: onnx.ModelProto
    data_sets: list  # Pairs of inputs and expected outputs.
    rtol: float
    atol: float

    def compare(self, expected, actual):
        """The standard runner's comparison. That one cannot take an absent value, nor count a sequence."""
        from onnx.backend.test.runner import Runner

        assert len(actual) == len(expected), f"{len(actual)} values, not {len(expected)}"
        for wanted, found in zip(expected, actual, strict=True):
            if wanted is None:
                assert found is None, "an absent value is present"
            elif isinstance(wanted, list):
                assert isinstance(found, list), "a sequence is not a list"
                self.compare(wanted, found)
            else:
                assert isinstance(found, np.ndarray), f"a tensor is a {type(found).__name__}"
                Runner.assert_similar_outputs([wanted], [found], self.rtol, self.atol)


def names():
    with zipfile.ZipFile(_path()) as archive:
        return sorted(archive.namelist())


def load(name):
    return NodeCase(*pickle.loads(_archive().read(name)))


@cache
def _archive():
    return zipfile.ZipFile(_path())


def _path():
    path = FOLDER / f"node-cases-onnx-{onnx.__version__}-numpy-{np.__version__}.zip"
    if not path.exists():
        FOLDER.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        _generate(partial)
        partial.replace(path)
    return path


def _generate(path):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = {case.name: case for case in collect_testcases()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, case in cases.items():
            data_sets = [(_plain(inputs), _plain(outputs)) for inputs, outputs in case.data_sets]
            archive.writestr(name, pickle.dumps((case.model, data_sets, case.rtol, case.atol)))


def _plain(value):
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)
