"""Builds the browser page into the wheel. Without a working Node.js, the engine installs without the page."""

import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPage(build_py):
    def run(self) -> None:
        super().run()
        # In a clone, `make ui` builds the page.
        if not self.editable_mode:
            build_page(Path(self.build_lib, "dmql", "ui", "static").resolve())


def build_page(output_directory: Path) -> None:
    try:
        for arguments in (["install", "--omit=dev"], ["run", "build", "--", "--outDir", str(output_directory)]):
            subprocess.run([shutil.which("npm") or "npm", *arguments], cwd="frontend", check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"warning: `dmql ui` will have no page, because npm failed: {error}", file=sys.stderr)


setup(cmdclass={"build_py": BuildWithPage})
