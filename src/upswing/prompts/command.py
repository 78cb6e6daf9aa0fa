"""What `upswing prompts train` and `resume` do between their flags and their table."""

import dataclasses
import hashlib
import random
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from upswing.base.errors import ConfigError, DataError, RunError
from upswing.base.progress import notice
from upswing.config.fields import from_json
from upswing.config.prompts import Asking, Job, Learning
from upswing.prompts import saving
from upswing.prompts.examples import Example
from upswing.prompts.files import read_examples
from upswing.prompts.fitting import fit, resume
from upswing.prompts.models.protocol import ModelError
from upswing.prompts.selector import Selector
from upswing.prompts.specs import build_reward, code_options, settled
from upswing.runs.folder import CONFIG, RunFolder, require_unused

HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 500


def train(job: Job, asking: Asking, learning: Learning, path: Path) -> Selector:
    """Run a job in `path`. If the same job stopped early there, go on with it."""
    splits = _read_splits(job)
    solved = splits["pool"] + splits["train"]
    asking = settled(asking, solved)
    # Whatever decides the result. The other options, such as the time-out, may change between tries.
    asked = (asking.model, asking.template, asking.instruction, asking.scorer)
    decisive = (splits, job.shots, job.seed, job.encoder, job.max_calls, learning, asked)
    digest = hashlib.sha256(ascii(decisive).encode()).hexdigest()
    stopped = _stopped_early(path, digest)
    if not stopped:
        require_unused(path)
    cache = asking.cache and str(Path(asking.cache).resolve())
    notes = {"asking": dataclasses.asdict(dataclasses.replace(asking, cache=cache)), "job": digest}

    with closing(build_reward(asking, solved, path)) as reward, _resumable(path):
        notice(f"{'Resuming' if stopped else 'Training in'} {path}, with the scorer {asking.scorer}.")
        if stopped:
            return resume(path, reward, device=asking.device)
        return fit(
            splits["pool"],
            splits["train"],
            reward,
            shots=job.shots,
            dev=splits.get("dev"),
            test=splits.get("test"),
            seed=job.seed,
            learning=learning,
            encoder=job.encoder,
            zero_shot=True,
            max_calls=job.max_calls,
            run_dir=path,
            device=asking.device,
            notes=notes,
        )


def go_on(run: RunFolder, changes: Mapping[str, Any]) -> Selector:
    """Finish a run of `train`, with these `changes` to its options. Code that it names must be among them."""
    if saving.is_finished(run):
        notice(f"{run.path} had already finished.")
        return saving.load(run.path)
    with saving.reading(run):
        if "asking" not in run.config["notes"]:
            raise RunError(
                f"{run.path} was started from Python, and a run holds no code. "
                "Finish it with upswing.prompts.resume(run_dir, reward)."
            )
        saved = from_json(Asking, run.config["notes"]["asking"])
    if missing := [name for name in code_options(saved) if name not in changes]:
        flags = " ".join(f"--{name} {getattr(saved, name)}" for name in code_options(saved))
        raise ConfigError(
            f"The {missing[0]} of {run.path} is Python code, which a run never imports on its own word. "
            f"If you trust it, run: upswing prompts resume {run.path} {flags}"
        )
    for name in ("model", "scorer"):
        if changes.get(name, getattr(saved, name)) != getattr(saved, name):
            raise ConfigError(
                f"{run.path} got its rewards with --{name} {getattr(saved, name)}. For another, start a new run."
            )
    asking, task = dataclasses.replace(saved, **changes), saving.load_task(run)
    solved = task.pool.examples + task.questions[: task.sizes["train"]]
    with closing(build_reward(asking, solved, run.path)) as reward, _resumable(run.path):
        return resume(run.path, reward, device=asking.device)


def _read_splits(job: Job) -> dict[str, list[Example]]:
    files = {"pool": job.pool, "train": job.train, "dev": job.dev, "test": job.test}
    columns = {"input_column": job.input_column, "output_column": job.output_column}
    splits = {
        name: read_examples(file, **columns, candidates_column=job.candidates_column, encoding=job.encoding)
        for name, file in files.items()
        if file is not None
    }
    if job.candidates_column and all(question.candidates is None for question in splits["train"]):
        raise DataError(f"{job.train} has nothing in a column named {job.candidates_column!r}. Check the name.")
    if job.dev is None and job.test is None:
        questions = random.Random(0).sample(splits["train"], len(splits["train"]))
        if len(questions) < 2:
            raise DataError(f"{job.train} has one question, and some must be held out. Add more, or give --test.")
        count = min(max(round(HELD_OUT_SHARE * len(questions)), 1), MOST_HELD_OUT)
        splits["test"], splits["train"] = questions[:count], questions[count:]
        notice(f"With no --dev or --test, {count:,} of the {len(questions):,} questions are held out to test.")
    return splits


def _stopped_early(path: Path, digest: str) -> bool:
    if not (path / CONFIG).is_file():
        return False
    run = RunFolder.open(path)
    return run.kind == saving.KIND and run.config.get("notes", {}).get("job") == digest and not saving.is_finished(run)


@contextmanager
def _resumable(path: Path) -> Iterator[None]:
    try:
        yield
    except (ModelError, KeyboardInterrupt):
        if (path / CONFIG).is_file():
            notice(f"Every answer so far is saved. To go on, run: upswing prompts resume {path}")
        raise
