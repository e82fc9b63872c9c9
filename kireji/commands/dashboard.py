"""Saves a W&B view of the runs in or below the folders given, and prints its address: dashboard DIR [DIR ...]"""

from dataclasses import dataclass

from kireji.common.cache import digest
from kireji.common.console import log
from kireji.common.errors import UserError, brief
from kireji.common.outputs import OutputFile, Replacing
from kireji.comparison.runs import read_runs
from kireji.training.reporting import wandb_run
from kireji.training.workdir.layout import local_path


@dataclass(frozen=True)
class Options:
    output: str | None = None
    """Write the view's specification to this .json file, and upload nothing. Without a login: dashboard.json."""


OPTIONS, TAKES = (Options, Replacing), "words"


def main(options: Options, replacing: Replacing, folders: list[str]) -> None:
    if options.output and not options.output.lower().endswith(".json"):
        raise UserError("--output takes the name of a .json file.")
    if not folders:
        raise UserError("Name the folders of the runs: dashboard DIR [DIR ...]")
    runs, paths = read_runs(folders), sorted({local_path(folder, "workdir").resolve() for folder in folders})
    client = wandb_run.client_settings()
    import wandb

    from kireji.comparison import view

    title = "Kireji: " + ", ".join(path.name for path in paths)
    workspace = view.workspace(runs, title, client)
    if options.output or wandb_run.choose_mode("auto", client) != "online":
        path = local_path(options.output or "dashboard.json", "output")
        with OutputFile(path, "dashboard", replacing.overwrite).drafted() as draft:
            draft.write_text(view.specification(workspace), "utf-8")
        why = "" if options.output else " W&B has no login here, or is set to offline."
        return log.info("Wrote %s, and uploaded nothing.%s", path, why)
    records = [wandb_run.Record.read(run.workdir) for run in runs]
    if unsent := sum(not (record and record.is_online) for record in records):
        log.info("%d of the %d runs may not be on W&B yet. `wandb sync` uploads an offline one.", unsent, len(runs))
    try:
        print(view.save(workspace, name=digest(list(map(str, paths)))[:11]))
    except (wandb.Error, ValueError) as error:
        raise UserError(f"W&B did not save the view: {brief(error)}") from error
