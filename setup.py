"""What pyproject.toml cannot say: the version is the Cargo workspace's."""

import re
from pathlib import Path

from setuptools import setup

[version] = re.findall(r'^version = "(.*)"', Path("Cargo.toml").read_text("utf-8"), re.MULTILINE)
setup(version=version, options={"bdist_wheel": {"py_limited_api": "cp310"}})
