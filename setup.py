"""Finds the packages; everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import find_packages, setup

# Top-level folders that install inside the package. Naming them here makes a build independent of
# the symlinks that serve a checkout, which an sdist or a Windows clone does not keep.
LINKED = ("meta_learning", "research")

packages = find_packages(
    include=["tensor2robot", "tensor2robot.*"], exclude=[f"tensor2robot.{n}*" for n in LINKED]
)
for name in LINKED:
    packages += [f"tensor2robot.{name}"]
    packages += [f"tensor2robot.{name}.{child}" for child in find_packages(str(Path(name)))]

setup(packages=packages, package_dir={f"tensor2robot.{name}": name for name in LINKED})
