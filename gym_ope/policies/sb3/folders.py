"""Which files belong to one RL Zoo run. Finding out needs no Stable-Baselines3.

RL Zoo saves `Env.zip`, `best_model.zip` and checkpoints side by side, and its config in `Env/`.
On the Hugging Face Hub, the model and the config share a folder.
"""

from pathlib import Path

from gym_ope.errors import PolicyError


def config_folder(archive: Path) -> Path | None:
    """The folder with the config under which this model was trained, if RL Zoo trained it."""
    run = archive.absolute().parent
    for folder in (run / archive.stem, run):
        if _has_config(folder):
            return folder
    is_interim = archive.stem == "best_model" or archive.stem.endswith("_steps")
    folders = [each for each in _inner_folders(run) if is_interim or _beside(each).is_file()]
    if len(folders) > 1:
        raise PolicyError(
            f"{archive} lies beside the configs of several RL Zoo runs. Put it in a folder with "
            "its own config alone."
        )
    return folders[0] if folders else None


def final_model(folder: Path) -> Path | None:
    """The zip that a run's folder stands for, or the folder with its config. None for others."""
    if _has_config(folder):
        on_hub = [path for path in folder.glob("*.zip") if path.stem != "train_eval_metrics"]
        archives = on_hub or [_beside(folder)]
    elif not (archives := list(map(_beside, _inner_folders(folder)))):
        return None
    if len(archives) > 1 or not archives[0].is_file():
        raise PolicyError(
            f"{folder} does not hold the final model of one RL Zoo run. Name the zip to score, "
            "such as its best_model.zip."
        )
    return archives[0]


def _has_config(folder: Path) -> bool:
    return all((folder / name).is_file() for name in ("config.yml", "args.yml"))


def _inner_folders(run: Path) -> list[Path]:
    """A folder with a model of its own is another run."""
    found = (path.parent for path in run.glob("*/args.yml"))
    return [folder for folder in found if _has_config(folder) and not any(folder.glob("*.zip"))]


def _beside(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.zip")
