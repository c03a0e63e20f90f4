"""Bringing a sweep's runs up to date, so that it can be cut short at any moment and begun again.

MLflow itself is the only memory. A run is born with its key, so it is always found again. It is complete when it
bears the fingerprint of the wanted content and is no longer RUNNING.
"""

import contextlib
import getpass
import hashlib
import json
import shutil
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.tracking.runs import CONTENT, KEY, KIND, SWEEP, WantedRun, fingerprint, fitted, of_sweep
from pipeline.tracking.store import Store, as_tracking_error
from pipeline.tracking.uris import local_path

if TYPE_CHECKING:
    from mlflow.entities import Run

SUPERSEDED = "superseded"
_WRITTEN = "mlflow.shardsweep.written"
_LONGEST_NAME, _LONGEST_PARAM, _LONGEST_TAG = 250, 6000, 8000


@dataclass(frozen=True)
class _Found:
    run_id: str
    status: str
    params: dict[str, str]
    metrics: dict[str, float]  # the last of each
    content: str
    written: str  # the _WRITTEN tag: what a write, finished or not, may have left in the run
    tags: frozenset[str]
    artifact_uri: str
    new: bool = False


class RunWriter:
    def __init__(self, store: Store, experiment_id: str, sweep_id: str, created_ms: int) -> None:
        self._store, self._client = store, store.client
        self._experiment_id, self._sweep_id, self._created_ms = experiment_id, sweep_id, created_ms
        self._unclaimed = self._search()
        self._claimed: dict[str, _Found] = {}
        self._kept: set[str] = set()
        self.runs_written = 0

    def reserve(self, run: WantedRun) -> str:
        """The id that `run` will have, for a parent, which is completed after its children."""
        return self._claim(self._fit(run), None).run_id

    def was_complete(self, reserved: WantedRun) -> bool:
        """Whether an earlier call got as far as finishing this run."""
        found = self._claimed[reserved.key]
        return bool(found.content) and found.status != "RUNNING"

    def write(self, run: WantedRun) -> bool:
        """Whether there was anything to write."""
        run = self._fit(run)
        content = self._content(run)
        found = self._claim(run, content)
        del self._claimed[run.key]
        self._kept.add(found.run_id)
        if found.content == content and found.status == run.status and not _lost_artifacts(found, run):
            return False
        if found.new:
            self._fill(found, run, {})
        else:
            self._rewrite(found, run, content)
        self.runs_written += 1
        return True

    def remove_strays(self) -> None:
        """Deletes the sweep's runs that were not asked for, and any twin that a repeated request made."""
        for runs in (self._search() if self._store.retries else self._unclaimed).values():
            for found in runs:
                if found.run_id not in self._kept:
                    self._retire(found)

    def _search(self) -> dict[str, list[_Found]]:
        by_key: dict[str, dict[str, _Found]] = defaultdict(dict)
        for run in self._store.runs(self._experiment_id, of_sweep(self._sweep_id)):
            if key := run.data.tags.get(KEY):
                by_key[key][run.info.run_id] = _found(run)
        return {key: list(runs.values()) for key, runs in by_key.items()}

    def _fit(self, run: WantedRun) -> WantedRun:
        tags = {name: fitted(value, _LONGEST_TAG) for name, value in run.tags.items()}
        tags |= {KEY: run.key, SWEEP: self._sweep_id, "mlflow.runName": fitted(run.name, _LONGEST_NAME)}
        params = {name: fitted(value, _LONGEST_PARAM) for name, value in run.params.items()}
        return replace(run, tags=tags, params=params)

    def _content(self, run: WantedRun) -> str:
        with as_tracking_error(self._store.uri):
            files = {
                name: hashlib.sha256(source.read_bytes() if isinstance(source, Path) else source).hexdigest()
                for name, source in run.artifacts.items()
            }
        return fingerprint([run.status, run.params, run.tags, run.metrics, files])

    def _claim(self, run: WantedRun, content: str | None) -> _Found:
        if run.key not in self._claimed:
            candidates = self._unclaimed.pop(run.key, [])
            candidates.sort(key=lambda found: (found.status == "RUNNING", found.content != content, found.run_id))
            chosen = next((found for found in candidates if _can_become(found, run)), None)
            for found in candidates:
                if found is not chosen:
                    self._retire(found)
            self._claimed[run.key] = chosen or self._create(run, content)
        return self._claimed[run.key]

    def _create(self, run: WantedRun, content: str | None) -> _Found:
        tags = _first_tags(run, content)
        created = self._store.call(self._client.create_run, self._experiment_id, self._created_ms, tags)
        return replace(_found(created), new=content is not None)

    def _rewrite(self, found: _Found, run: WantedRun, content: str) -> None:
        call, client, run_id = self._store.call, self._client, found.run_id
        if found.content:
            call(client.set_tag, run_id, CONTENT, "", synchronous=True)
        # Only tags that we set: the others are the user's.
        for name in found.tags.intersection(json.loads(found.written)["tags"]).difference(run.tags):
            call(client.delete_tag, run_id, name)
        if found.written != _inventory(run):
            call(client.set_tag, run_id, _WRITTEN, _inventory(run), synchronous=True)
        self._fill(found, run, run.tags)
        call(client.set_tag, run_id, CONTENT, content, synchronous=True)

    def _fill(self, found: _Found, run: WantedRun, tags: dict[str, str]) -> None:
        from mlflow.entities import Metric, Param, RunTag

        # One timestamp throughout makes logging a value twice harmless. It also gives the run no duration: the time
        # that logging took would only mislead.
        run_id, when = found.run_id, self._created_ms
        self._upload(found, run)
        self._store.call(
            self._client.log_batch,
            run_id,
            [Metric(name, value, when, step) for name, series in run.metrics.items() for step, value in series.items()],
            [Param(name, value) for name, value in run.params.items()],
            [RunTag(name, value) for name, value in tags.items()],
            synchronous=True,
        )
        self._store.call(self._client.set_terminated, run_id, run.status, when)

    def _upload(self, found: _Found, run: WantedRun) -> None:
        if not run.artifacts:
            return
        with as_tracking_error(self._store.uri):
            if folder := local_path(found.artifact_uri):  # the client would fetch the run again, and copy twice
                _copy_artifacts(run, folder)
                return
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as staging:
                _copy_artifacts(run, Path(staging))
                self._store.call(self._client.log_artifacts, found.run_id, staging)

    def _retire(self, found: _Found) -> None:
        """MLflow only hides a deleted run, so it must not pass for a point, or for running, where it is shown."""
        from mlflow.entities import RunTag

        call, client = self._store.call, self._client
        if found.status == "RUNNING":
            call(client.set_terminated, found.run_id, "KILLED", self._created_ms)
        call(client.log_batch, found.run_id, tags=[RunTag(CONTENT, ""), RunTag(KIND, SUPERSEDED)], synchronous=True)
        call(client.delete_run, found.run_id)


def _first_tags(run: WantedRun, content: str | None) -> dict[str, str]:
    tags = run.tags | {_WRITTEN: _inventory(run), CONTENT: content or ""}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        tags["mlflow.user"] = getpass.getuser()
    return tags


def _copy_artifacts(run: WantedRun, folder: Path) -> None:
    for name, source in run.artifacts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, Path):
            shutil.copyfile(source, folder / name)
        else:
            (folder / name).write_bytes(source)


def _found(run: "Run") -> _Found:
    tags = run.data.tags
    written = tags.get(_WRITTEN) or json.dumps({"metrics": "unknown", "artifacts": [], "tags": []})
    content = tags.get(CONTENT, "")
    return _Found(
        run.info.run_id,
        run.info.status,
        run.data.params,
        run.data.metrics,
        content,
        written,
        frozenset(tags),
        run.info.artifact_uri,
    )


def _inventory(run: WantedRun) -> str:
    metrics = fingerprint(run.metrics) if run.metrics else None
    # A parent's plots may be too many for a tag. One that is no longer drawn does not justify a new parent.
    artifacts = sorted(name for name in run.artifacts if run.tags[KIND] == "point")
    return json.dumps({"metrics": metrics, "artifacts": artifacts, "tags": sorted(run.tags)})


def _can_become(found: _Found, run: WantedRun) -> bool:
    """MLflow cannot change a param, or remove a metric or an artifact."""
    written = json.loads(found.written)
    # A point that an earlier release logged keeps its run, and the user's tags, when it gains metrics.
    only_more = run.tags[KIND] == "point" and all(run.metrics.get(n) == {0: v} for n, v in found.metrics.items())
    return (
        all(run.params.get(name) == value for name, value in found.params.items())
        and (written["metrics"] in (None, fingerprint(run.metrics)) or only_more)
        and set(written["artifacts"]) <= run.artifacts.keys()
    )


def _lost_artifacts(found: _Found, run: WantedRun) -> bool:
    """Known only where they are local files. Asking a server would cost a request for every run."""
    folder = local_path(found.artifact_uri)
    return folder is not None and not all((folder / name).exists() for name in run.artifacts)
