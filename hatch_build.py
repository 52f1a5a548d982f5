"""Puts the web page's chart library into the wheel, from its makers' Python package.

That package is needed only to build, so it never clashes with a version that a user has beside rota.
"""

import shutil
from importlib.metadata import distribution
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = "rota/_web/page/vendor"
FILES = {"plotly.min.js": "plotly.min.js", "LICENSE.txt": "plotly-license.txt"}


class ChartLibrary(BuildHookInterface):
    def initialize(self, version, build_data):
        found = {each.name: each.locate() for each in distribution("plotly").files}
        for theirs, ours in FILES.items():
            if version == "editable":
                Path(self.root, "src", FOLDER).mkdir(exist_ok=True)
                shutil.copyfile(found[theirs], Path(self.root, "src", FOLDER, ours))
            else:
                build_data["force_include"][str(found[theirs])] = f"{FOLDER}/{ours}"
