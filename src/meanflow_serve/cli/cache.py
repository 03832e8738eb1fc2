"""`meanflow cache`."""

from datetime import datetime
from typing import Annotated, Literal

from typer import Argument


def cache(
    action: Annotated[
        Literal["list", "clear"], Argument(help="List or delete the cached exports.")
    ] = "list",
) -> None:
    """List the cached exports, or delete those that are not in use."""
    from tqdm import tqdm

    from meanflow_serve.system import cache_entries
    from meanflow_serve.system.files import get_cache_root

    def format_bytes(byte_count: float) -> str:
        return tqdm.format_sizeof(byte_count, "B")

    limit_bytes, entries = cache_entries.get_limit_bytes(), cache_entries.list_entries()
    if action == "clear":
        removed_sizes = [entry.size_bytes for entry in entries if entry.remove()]
        print(f"Removed {len(removed_sizes)} cache entries ({format_bytes(sum(removed_sizes))}).")
        entries = cache_entries.list_entries()
    for entry in reversed(entries):
        last_used_time = datetime.fromtimestamp(entry.last_used_time)
        usage = "in use" if entry.is_in_use else f"{last_used_time:%F %R}"
        print(f"{format_bytes(entry.size_bytes):>8}  {usage:<16}  {entry.source}")
    export_bytes = sum(entry.size_bytes for entry in entries)
    print(
        f"{format_bytes(export_bytes)} of exports in {get_cache_root()}. "
        f"The size limit is {limit_bytes / 1e9:g} GB."
    )
    if other_bytes := cache_entries.get_directory_size(get_cache_root()) - export_bytes:
        print(
            f"{format_bytes(other_bytes)} of other files, such as decoded training images, "
            "are never evicted."
        )
