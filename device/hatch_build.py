"""Takes the device's version and requirements from drod's own pyproject.toml, which alone lists them."""

import tomllib
from itertools import chain
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement


class DeviceMetadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        project = tomllib.loads(Path(self.root, "..", "pyproject.toml").read_text("utf-8"))["project"]
        for key in ("license", "requires-python", "scripts", "version"):
            metadata[key] = project[key]

        extras = project["optional-dependencies"]
        left_out = [project["name"], *self.config["left-out"]]
        included = chain(project["dependencies"], *(extras[name] for name in self.config["included-extras"]))
        metadata["dependencies"] = [line for line in included if Requirement(line).name not in left_out]
        by_name = {Requirement(line).name: line for line in chain(project["dependencies"], *extras.values())}
        metadata["optional-dependencies"] = {
            extra: [by_name[name] for name in names] for extra, names in self.config["optional"].items()
        }
