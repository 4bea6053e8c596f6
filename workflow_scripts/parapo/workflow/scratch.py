"""Move the large directories to `site.scratch` behind symlinks, so that the paths that Snakemake sees do not change."""

import os
import shutil
import tempfile
from pathlib import Path

from parapo.artifacts import files
from parapo.config.schema import Site
from parapo.errors import UserError

_LARGE_DIRECTORIES = (Path("work"), Path("results/models"))


def set_cache_directories(site: Site) -> None:
    """Put the Hugging Face caches under `site.scratch`, if it is set. Call this before importing the Hub client."""
    # HF_HOME is unchanged, because it holds the user's token.
    if site.scratch:
        os.environ["HF_HUB_CACHE"] = f"{site.scratch}/huggingface/hub"
        os.environ["HF_XET_CACHE"] = f"{site.scratch}/huggingface/xet"
        os.environ["HF_DATASETS_CACHE"] = f"{site.scratch}/huggingface/datasets"


def link_directories(site: Site) -> None:
    """Move `work/` and `results/models/` under `site.scratch`, if it is set, and replace each with a symlink."""
    for directory in _LARGE_DIRECTORIES:
        backup_path = directory.with_name(f".{directory.name}.moved")
        if backup_path.exists() and not os.path.lexists(directory):
            # An earlier run was killed before it created the symlink.
            backup_path.rename(directory)
        if directory.is_symlink() and not directory.exists():
            raise UserError(
                f"{directory} links to {directory.readlink()}, which does not exist. Restore that directory, or "
                "delete the link to recompute its contents."
            )
        if not site.scratch or directory.resolve().is_relative_to(Path(site.scratch).resolve()):
            continue
        Path(site.scratch).mkdir(parents=True, exist_ok=True)
        # A unique name lets several projects use one scratch directory.
        target = Path(tempfile.mkdtemp(prefix=f"{Path.cwd().name}-{directory.name}-", dir=site.scratch))
        shutil.copymode(Path.cwd(), target)
        if directory.exists():
            try:
                shutil.copytree(directory, target, symlinks=True, dirs_exist_ok=True)
            except BaseException:
                files.remove_path(target)
                raise
            files.sync_to_disk(target)
            directory.rename(backup_path)
        directory.parent.mkdir(exist_ok=True)
        directory.symlink_to(target)
        files.remove_path(backup_path)
