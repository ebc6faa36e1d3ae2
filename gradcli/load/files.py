"""Read tensors from files without running any code that they hold."""

from __future__ import annotations

import argparse
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy
import torch

from gradcli.errors import GradcliError
from gradcli.report.disk import require_file


def read_tensors(path: Path, beside: bool = False) -> Any:
    """A tensor, or a nest of them. With `beside`, objects beside them are read as `Inert`."""
    require_file(path)
    suffix = path.suffix.lower()
    try:
        if suffix == ".npy":
            return _from_array(numpy.load(path, allow_pickle=False))
        if suffix == ".npz":
            with numpy.load(path, allow_pickle=False) as arrays:
                return {name: _from_array(arrays[name]) for name in arrays}
        if suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        with torch.serialization.safe_globals([*_harmless(), *_stand_ins(path, beside)]):
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        if beside:  # the plain way names the object that stands in the way
            return read_tensors(path)
        if unsafe := re.search(r"GLOBAL (\S+)|Object arrays", str(error)):
            raise GradcliError(
                f"{path} holds pickled Python objects ({unsafe[1] or 'an object array'}), "
                "and loading those can run any code",
                "save plain tensors instead, as with `torch.save(model.state_dict(), path)`",
            ) from None
        raise GradcliError(
            f"{path} is damaged, or is not a tensor file ({type(error).__name__})",
            "give a .pt, .safetensors, .npy or .npz file",
        ) from None


class Inert:
    """Stands for any class or function that a checkpoint names. It takes all, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _stand_ins(path: Path, wanted: bool) -> list[Any]:
    if not (wanted and zipfile.is_zipfile(path)):
        return []
    with torch.serialization.safe_globals(_harmless()):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    return [(type("Inert", (Inert,), {}), name) for name in names]


def _harmless() -> list[Any]:
    """Plain data that training checkpoints keep beside the weights."""
    scalar = numpy.float64(0).__reduce__()[0]
    dtypes = [type(numpy.dtype(name)) for name in ("float32", "float64", "int32", "int64")]
    return [argparse.Namespace, scalar, numpy.dtype, *dtypes]


def _from_array(array: Any) -> torch.Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
