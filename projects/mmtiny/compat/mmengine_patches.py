"""Patches of MMEngine's calls to removed APIs, and filters for upstream warnings."""

import warnings
from importlib.resources import files
from importlib.util import find_spec
from types import SimpleNamespace

from mmengine.config import config, utils
from mmengine.utils.dl_utils import misc


def patch_config_paths() -> None:
    """Resolve `package::config.py` without `pkg_resources`, which setuptools has removed."""
    utils.MODULE2PACKAGE["mmtiny"] = "mmtiny"
    config.is_installed = lambda package: find_spec(package) is not None
    config.get_installed_path = lambda package: str(files(package))


def patch_module_loaders() -> None:
    """Replace `pkgutil.find_loader`, which Python 3.14 has removed."""
    misc.pkgutil = SimpleNamespace(find_loader=lambda name: getattr(find_spec(name), "loader", None))


def filter_upstream_warnings() -> None:
    warnings.filterwarnings("ignore", r"torch\.meshgrid: in an upcoming release")
    warnings.filterwarnings("ignore", r"`torch\.cuda\.amp\.autocast", module="mmdet|mmyolo")
