"""Minari's datasets, read and written by Minari itself. Nothing is downloaded."""

import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from gymnasium import Env

from upswing.base.errors import DataError, UpswingError
from upswing.base.imports import require

DATA, METADATA = "data", "metadata.json"


def open_dataset(name: str | PathLike[str]) -> Any:
    """A `MinariDataset`, from its folder or else its id."""
    minari = _minari()
    with reading_dataset(name):
        folder = _data_folder(Path(name)) or _data_folder(minari.storage.get_dataset_path() / name)
        if folder is None:
            raise DataError(
                f"{name} is neither a folder that holds a Minari dataset nor the id of one on this machine. "
                "Make one with `upswing record`, or fetch one with `minari download ID`."
            )
        metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise DataError(
                f"{name} does not hold its spaces, so Minari would import and make the env that it names. "
                "If you trust it, open it with minari.load_dataset, and give that as data=."
            )
        return minari.MinariDataset(folder)


def folder_of(dataset: Any) -> Path | None:
    """Where a dataset can be opened again, unless it is a selection of what is there."""
    whole = list(dataset.episode_indices) == list(range(dataset.storage.total_episodes))
    folder = Path(dataset.storage.data_path).resolve()
    return None if not whole else folder.parent if folder.name == DATA else folder


@contextmanager
def reading_dataset(name: object) -> Iterator[None]:
    """Minari and the libraries under it meet a damaged file with errors of every kind."""
    try:
        yield
    except (UpswingError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"Minari cannot read {name}: {type(error).__name__}: {error}") from error


def write_dataset(
    out: str | PathLike[str], episodes: Iterable[Mapping[str, Any]], env: Env[Any, Any], *, append: bool = False
) -> None:
    """Make `out` a dataset of `env`, or add to the one there. Nothing changes until every episode is written.

    Images are kept exactly, not as JPEG.
    """
    minari, out = _minari(), Path(out).absolute()  # Minari cannot write to a relative path.
    data, partial, replaced = out / DATA, out / f".{DATA}.partial", out / f".{DATA}.replaced"
    try:
        if replaced.exists() and not data.exists():  # A kill fell between the two renames below.
            replaced.rename(data)
        exists = out.exists() and (not out.is_dir() or bool({*out.iterdir()} - {partial}))
        if exists and not (append and (data / METADATA).exists()):
            advice = "Choose another folder, or append to it." if data.exists() else "Choose another folder."
            raise DataError(f"{out} already exists, and is never overwritten. {advice}")
        for stale in (partial, replaced):
            shutil.rmtree(stale, ignore_errors=True)
        out.mkdir(parents=True, exist_ok=True)
        storage = _copy(data, partial, env) if exists else _new(partial, _id_for(out), env)
        storage.update_episodes(minari.data_collector.EpisodeBuffer(**episode) for episode in episodes)
        if exists:
            data.rename(replaced)
        partial.rename(data)
        shutil.rmtree(replaced, ignore_errors=True)
    except OSError as error:
        raise DataError(f"Cannot write {out}: {error.strerror or error}. Free some space or choose another.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _copy(data: Path, partial: Path, env: Env[Any, Any]) -> Any:
    dataset = open_dataset(data)
    for name in ("observation_space", "action_space"):
        if (held := getattr(dataset, name)) != getattr(env, name):
            raise DataError(f"{data.parent} has the {name} {held}, but the env has {getattr(env, name)}.")
    return open_dataset(shutil.copytree(data, partial)).storage


def _new(folder: Path, id: str, env: Env[Any, Any]) -> Any:
    minari, spec = _minari(), env.spec
    try:
        spec = spec if spec and spec.to_json() else None
    except (TypeError, ValueError):  # The env is made by code that has no name.
        spec = None
    try:
        storage = minari.dataset.minari_storage.MinariStorage.new(
            folder, env.observation_space, env.action_space, spec, jpeg_encoding=False
        )
    except NotImplementedError as error:
        raise DataError(f"Minari cannot hold this env's spaces. {error}.") from None
    storage.update_metadata({"dataset_id": id, "minari_version": minari.__version__, "algorithm_name": "Upswing"})
    return storage


def _id_for(out: Path) -> str:
    """Minari's ids end in a version. Among its own datasets, an id is the path from their folder."""
    out = out.resolve()
    name = re.sub(r"[^-\w]+", "-", out.name)
    if not re.fullmatch(r".+-v\d+", name):
        return f"{name}-v0"
    home = _minari().storage.get_dataset_path().resolve()
    return out.relative_to(home).as_posix() if out.is_relative_to(home) else name


def _data_folder(path: Path) -> Path | None:
    return next((folder for folder in (path / DATA, path) if (folder / METADATA).is_file()), None)


def _minari() -> Any:
    minari, _ = (require(module, extra="data", purpose="Minari's format") for module in ("minari", "h5py"))
    return minari
