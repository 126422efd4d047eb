"""Packaging: reads requirements/ and puts configs/ into the package as mmtiny/.mim/configs."""

import shutil
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent
EXTRAS = ("dicom", "export", "oriented")


def read_requirements(*names: str) -> list[str]:
    paths = [ROOT / "requirements" / f"{name}.txt" for name in names]
    lines = [line for path in paths for line in path.read_text(encoding="utf-8").splitlines()]
    return [line for line in lines if line and not line.startswith("#")]


class BuildWithConfigs(build_py):
    """Copies configs/ into the package, or links it in an editable install."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            link = ROOT / "projects/mmtiny/.mim/configs"
            link.unlink(missing_ok=True)
            link.symlink_to("../../../configs", target_is_directory=True)
        else:
            target = Path(self.build_lib) / "mmtiny/.mim/configs"
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(ROOT / "configs", target, ignore=shutil.ignore_patterns("__pycache__"))


setup(
    package_dir={"": "projects"},
    packages=find_packages("projects"),
    package_data={
        "": ["py.typed"],
        "mmtiny": [".mim/model-index.yml", ".mim/tools/*.py", "zoo/pretrained/*.pth", "zoo/pretrained/*.md"],
        "mmtiny.visualization": ["templates/*.html"],
    },
    include_package_data=False,
    install_requires=read_requirements("runtime"),
    extras_require={name: read_requirements(name) for name in (*EXTRAS, "tensorboard")}
    | {"dev": read_requirements("dev", *EXTRAS)},
    cmdclass={"build_py": BuildWithConfigs},
)
