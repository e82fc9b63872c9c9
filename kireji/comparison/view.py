"""Lays a W&B workspace out for some runs, from the metrics that they log. It holds keys and run ids, and no values."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces
from wandb_workspaces import expr

from kireji.common.errors import UserError, bullets
from kireji.comparison.runs import RunResult, group
from kireji.comparison.table import differing, is_wide, telling_keys
from kireji.data.formats import images, volumes
from kireji.training.reporting.wandb_run import VARIANT, Record, project_of
from kireji.training.workdir.settings import REPEATS

_SPEED = ("examples_per_second", "mfu", "input_wait", "peak_device_memory_gb", "peak_host_memory_gb")
_OPTIMIZER = ("learning_rate", "encoder_learning_rate", "gradient_norm")
_MOST_CLASSES = 24


def _config(key: str) -> str:
    return f"config:{key}.value"


class _Setting(panels.ParallelCoordinatesPlotColumn):
    """A column for a flat key such as `model.norm`, which the library would take for a nested one."""

    def _to_model(self) -> Any:
        return super()._to_model().model_copy(update={"accessor": _config(self.metric.name)})


def workspace(runs: list[RunResult], title: str, client: Any) -> workspaces.Workspace:
    records = [Record.read(run.workdir) for run in runs]
    entity, project = _place(runs, records, client)
    over = [key for key in REPEATS if any(key in run.settings for run in runs)]
    groups = group(runs, over)
    keys, main = telling_keys(groups, over), groups[0].aim.metric
    logged = dict.fromkeys(key for run in runs for row in (*run.rows, run.scores) for key in row)
    mains = list(dict.fromkeys(run.manifest.best_metric for run in runs))
    names = dict.fromkeys(name.removeprefix("valid/") for run in runs for name in (*mains, *run.manifest.scores))
    has_test = any("test" in run.manifest.data for run in runs)
    scores = [f"{split}/{name}" for name in names for split in ("valid", "test")[: 1 + has_test]]
    scores = [key for key in scores if key in logged or key.partition("/")[2] != "loss"]
    is_sweep = len(groups) > 1 and (len(groups) > 2 or all(run.manifest.keys()["wandb.group"] for run in runs))
    media = dict.fromkeys(key for record in records if record for key in record.media)
    curves = [key for key in scores if key.startswith("valid/") and key not in (*mains, "valid/loss")]
    sections = {
        "Score": [*(_line(key, x) for key in mains for x in ("step", "minutes")), *map(_line, curves)],
        "Sweep": [_parallel(runs, keys, main)] if is_sweep else [],
        "Losses": [_line(key) for key in logged if _is_loss(key)],
        "Scores by class": [_line(key) for key in _by_class(logged)],
        "Speed": [_line(f"train/{name}") for name in _SPEED if f"train/{name}" in logged],
        "Pictures": [panels.MediaBrowser(title=key, media_keys=[key]) for key in media],
        "Optimizer": [_line(f"train/{name}") for name in _OPTIMIZER if f"train/{name}" in logged],
        "Inside the network": _watched(logged),
    }
    columns = [*keys, *(key for key in differing([run.settings for run in runs]) if key in over)]
    # Runs of earlier releases lack the key of their variant.
    grouping = [VARIANT] if all(run.manifest.scores for run in runs) else keys
    table = workspaces.RunsetSettings(
        filters=[expr.Metric("ID").isin(sorted(run.manifest.run_id for run in runs))],
        groupby=[expr.Config(f"{key}.value") for key in grouping],
        order=[expr.Ordering(expr.Summary(main), ascending=groups[0].aim.goal == "minimize")],
        pinned_columns=[*map(_config, columns), *(f"summary:{key}" for key in scores)],
    )
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="".join(c for c in title if c.isascii() or c.isalnum()),  # W&B refuses symbols such as emoji.
        sections=[workspaces.Section(name=name, panels=held, is_open=True) for name, held in sections.items() if held],
        settings=workspaces.WorkspaceSettings(x_axis="step", smoothing_type="none", max_runs=max(len(groups), 10)),
        runset_settings=table,
    )


def _place(runs: list[RunResult], records: list[Record | None], client: Any) -> tuple[str, str]:
    """Returns the entity, which is empty for the user's default one, and the project."""
    places = set()
    for run, record in zip(runs, records, strict=True):
        keys = run.manifest.keys()
        project = record.project if record else project_of(keys["wandb.project"], client)
        places.add(((record.entity if record else keys["wandb.entity"]) or "", project))
    entities, projects = ({name for name in names if name} for names in zip(*places, strict=True))
    if len(entities) > 1 or len(projects) > 1:
        listed = bullets(sorted("/".join(filter(None, place)) for place in places))
        raise UserError(f"A view belongs to one W&B project, but these runs are in:{listed}")
    return next(iter(entities), client.entity or ""), projects.pop()


def _line(metric: str, x: str = "step") -> panels.LinePlot:
    title = metric if x == "step" else f"{metric} against {x} of training"
    return panels.LinePlot(title=title, x=x, y=[metric], groupby_aggfunc="mean", groupby_rangefunc="minmax")


def _is_loss(key: str) -> bool:
    """Takes whatever an objective or a model logs in training for a term of the loss."""
    split, _, name = key.partition("/")
    return key == "valid/loss" or (split == "train" and "/" not in name and name not in (*_SPEED, *_OPTIMIZER))


def _by_class(logged: Iterable[str]) -> list[str]:
    """Leaves out a class that is named like a file, as a private run does."""
    keys = [key for key in logged if key.startswith("valid/") and key.count("/") > 1]
    return [key for key in keys if not key.lower().endswith((*images.SUFFIXES, *volumes.SUFFIXES))][:_MOST_CLASSES]


def _watched(logged: Iterable[str]) -> list[panels.LinePlot]:
    blocks = defaultdict(list)
    for key in (key for key in logged if key.startswith("train/watch/")):
        blocks[key.split("/")[2]].append(key)
    return [panels.LinePlot(title=name, x="step", y=keys, log_y=True) for name, keys in blocks.items()]


def _parallel(runs: list[RunResult], keys: list[str], metric: str) -> panels.ParallelCoordinatesPlot:
    axes = [_Setting(panels.Config(key), log=is_wide([run.settings.get(key) for run in runs])) for key in keys]
    score = panels.ParallelCoordinatesPlotColumn(panels.SummaryMetric(metric))
    return panels.ParallelCoordinatesPlot(title=f"{metric} by setting", columns=[*axes, score])


def specification(view: workspaces.Workspace) -> str:
    """Returns what `save` would send, as JSON."""
    spec = view._to_model().spec.model_dump(mode="json", by_alias=True, exclude_none=True)
    return json.dumps({"entity": view.entity, "project": view.project, "name": view.name, "spec": spec}, indent=1)


def save(view: workspaces.Workspace, name: str) -> str:
    """Saves the view under an id that is `name`, in place of any earlier one, and returns its address."""
    view.entity = view.entity or wandb.Api().default_entity
    view._internal_name = f"nw-{name}-v"
    with contextlib.suppress(ValueError):  # There is none yet.
        view._internal_id = workspaces.Workspace.from_url(view.url)._internal_id
    return view.save().url
