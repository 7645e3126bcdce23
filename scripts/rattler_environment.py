"""Installs a conda environment file with py-rattler, for machines that have no conda."""

import argparse
import asyncio
from pathlib import Path

import rattler
import yaml


async def create(environment_file: Path, prefix: Path) -> None:
    environment = yaml.safe_load(environment_file.read_bytes())
    records = await rattler.solve(
        environment["channels"],
        # Read leniently, as conda does: given as text, `name=version=build` is refused.
        [rattler.MatchSpec(spec, strict=False) for spec in environment["dependencies"]],
        # The overrides are CONDA_OVERRIDE_CUDA and its like, as conda reads them.
        virtual_packages=rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env()),
    )
    await rattler.install(records, target_prefix=prefix, show_progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment_file", type=Path)
    parser.add_argument("prefix", type=Path)
    arguments = parser.parse_args()
    asyncio.run(create(arguments.environment_file, arguments.prefix))


if __name__ == "__main__":
    main()
