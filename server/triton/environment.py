"""Builds the environment in which Triton's workers find this interpreter and its packages."""

import os
import sys
import sysconfig
from pathlib import Path

import meanflow_serve
from meanflow_serve.server.triton.directories import TritonDirectories
from meanflow_serve.server.triton.installation import TritonInstallation
from meanflow_serve.system.temp_paths import build_temp_variables, create_symlink


def prepare_environment(
    installation: TritonInstallation, directories: TritonDirectories
) -> dict[str, str]:
    """Returns Triton's environment, and creates the directories and symlinks that it references."""
    variables = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    variables.pop("MEANFLOW_API_KEY", None)
    # TMPDIR is inside the private directory, so a killed worker's files are removed with it.
    (temp_directory := directories.storage_link / "scratch").mkdir(exist_ok=True)
    variables |= build_temp_variables(temp_directory, directories.link_directory)
    # The Python backend finds this environment's packages through the python on PATH.
    path_prefixes = {
        "PATH": _prepare_python_path(directories.link_directory),
        "LD_LIBRARY_PATH": installation.library_directories,
    }
    for name, prefixes in path_prefixes.items():
        if prefixes:
            variables[name] = os.pathsep.join(
                filter(None, [*map(str, prefixes), variables.get(name)])
            )
    return variables


def _prepare_python_path(link_directory: Path) -> list[Path]:
    """Returns the directories to prepend to PATH.

    If any of this interpreter's paths is non-ASCII, the first is the bin directory of a new virtual
    environment in `link_directory`, which symlinks to the same interpreter and packages.
    """
    package, python_directory = Path(meanflow_serve.__file__).parent, Path(sys.executable).parent
    if "".join([str(python_directory), sys.base_prefix, str(package), *sys.path]).isascii():
        return [python_directory]
    venv_bin_directory = create_symlink(
        link_directory / "python/bin/python3", sys.executable
    ).parent
    home = create_symlink(link_directory / "base", sys.base_prefix) / "bin"
    venv_config = f"home = {home}\ninclude-system-site-packages = false\n"
    (venv_bin_directory.parent / "pyvenv.cfg").write_text(venv_config)
    # An editable install may locate meanflow_serve with an import hook instead of sys.path.
    paths = [create_symlink(link_directory / f"packages/own/{package.name}", package).parent]
    paths += [
        create_symlink(link_directory / f"packages/{i}", path)
        for i, path in enumerate(sys.path)
        if path
    ]
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": venv_bin_directory.parent}))
    site_packages.mkdir(parents=True, exist_ok=True)
    (site_packages / "linked.pth").write_text("\n".join(map(str, paths)))
    return [venv_bin_directory, python_directory]
