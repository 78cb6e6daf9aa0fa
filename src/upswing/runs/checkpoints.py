"""A checkpoint is a folder: a tree's arrays in `tensors.safetensors`, and the rest in `state.json`.

Reading one executes no code.
"""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from upswing.runs.storage import DamagedError, opened, read_json, sync_folder, write_json, writing

TENSORS, STATE = "tensors.safetensors", "state.json"


def write_checkpoint(folder: Path, tree: Mapping[str, Any]) -> None:
    """Save nested dicts and lists of tensors, NumPy arrays and JSON values into the new `folder`, atomically.

    Keys are strings, and tuples come back as lists.
    """
    tensors: dict[str, torch.Tensor] = {}
    state = _split(tree, "", tensors)
    partial = folder.with_name(f".{folder.name}.partial")
    with writing(folder):
        try:
            # What is left under this name must not be written through: in another's run it may hold links.
            shutil.rmtree(partial, ignore_errors=True)
            partial.unlink(missing_ok=True)
            partial.mkdir(parents=True)
            digest = _write_tensors(partial / TENSORS, tensors)
            write_json(partial / STATE, {"sha256": _checksums(digest, state), "state": state})
            shutil.copymode(partial / STATE, partial / TENSORS)  # safetensors makes its file private.
            sync_folder(partial)
            partial.rename(folder)
            sync_folder(folder.parent)  # Older checkpoints may be deleted only once this one outlasts a power cut.
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def read_checkpoint(folder: Path) -> dict[str, Any]:
    """The tree that `write_checkpoint` was given, with its tensors on the CPU."""
    content = read_json(folder / STATE)
    with opened(folder / TENSORS) as file:
        saved = content.get("sha256")
        for name, checksum in _checksums(hashlib.file_digest(file, "sha256").hexdigest(), content.get("state")).items():
            if not isinstance(saved, dict) or saved.get(name) != checksum:
                raise DamagedError(f"{folder / name} is damaged: it does not match its checksum.")
        # Mapped tensors would change with the file, and crash the process if it were cut short.
        return dict(_join(content["state"], safetensors.torch.load_file(folder / TENSORS, backend="pread")))


def _write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> str:
    """Return the file's checksum. A language model's tensors may fill the memory, so only shared ones are copied."""
    storages, apart = set(), {}
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        apart[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    try:
        safetensors.torch.save_file(apart, path)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    with path.open("r+b") as file:
        os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksums(of_tensors: str, state: Any) -> dict[str, str]:
    return {TENSORS: of_tensors, STATE: hashlib.sha256(json.dumps(state).encode()).hexdigest()}


def _split(tree: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Move the arrays into `tensors`, leaving references in their place."""
    if isinstance(tree, torch.Tensor):
        tensors[path] = tree.detach().cpu().contiguous()
        return {"$tensor": path}
    if isinstance(tree, np.ndarray):
        tensors[path] = torch.from_numpy(np.array(tree, order="C"))
        return {"$array": path}
    if isinstance(tree, Mapping):
        # A key of the user's, such as a word of a vocabulary, must not pass for a reference.
        return {
            f"${key}" if key.startswith("$") else key: _split(value, _below(path, key), tensors)
            for key, value in tree.items()
        }
    if isinstance(tree, list | tuple):
        return [_split(value, _below(path, str(i)), tensors) for i, value in enumerate(tree)]
    value = tree.item() if isinstance(tree, np.generic) else tree
    return {"$float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _below(path: str, key: str) -> str:
    key = key.replace("/", "//")
    return f"{path}/{key}" if path else key


def _join(state: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(state, list):
        return [_join(value, tensors) for value in state]
    if not isinstance(state, dict):
        return state
    if "$tensor" in state:
        return tensors[state["$tensor"]]
    if "$float" in state:
        return float(state["$float"])
    if "$array" in state:
        return tensors[state["$array"]].numpy()
    return {key.removeprefix("$"): _join(value, tensors) for key, value in state.items()}
