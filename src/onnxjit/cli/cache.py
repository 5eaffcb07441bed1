"""`onnxjit cache`."""

from contextlib import suppress
from typing import Annotated

from typer import Option

from onnxjit.cli.options import AsJson
from onnxjit.cli.terminal import say, show_table, to_json


def cache(
    clear: Annotated[bool, Option("--clear", help="Remove every compiled model.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show or empty the cache of compiled models."""
    from onnxjit.cache.folder import OUR_FILES, open_folder

    if (folder := open_folder()) is None:
        say(to_json({"path": None}) if as_json else "The cache is off, or its folder is unusable.")
        return
    sizes = []
    for path in folder.path.iterdir():
        # Another process may be trimming the cache.
        with suppress(FileNotFoundError):
            if OUR_FILES.fullmatch(path.name):
                size = path.stat().st_size
                if clear:
                    path.unlink()
                sizes.append(size)
    kept, removed = ([], sizes) if clear else (sizes, [])
    if as_json:
        facts = {"path": str(folder.path), "files": len(kept), "bytes": sum(kept)}
        say(to_json(facts | {"limit_bytes": folder.capacity, "removed_bytes": sum(removed)}))
    elif clear:
        say(f"Removed {len(removed)} files, {sum(removed) / 1e6:,.1f} MB, from {folder.path}.")
    else:
        size_text = f"{sum(kept) / 1e6:,.1f} MB of {folder.capacity / 1e6:,.0f} MB"
        show_table(("", ""), [("Folder", folder.path), ("Files", len(kept)), ("Size", size_text)])
