"""Where kernels run. To add a device, write a module here whose `DEVICE` follows the protocol in `base.py`."""

import pkgutil
from functools import lru_cache
from importlib import import_module

from fastgtd.devices.base import Device
from fastgtd.errors import spelling


@lru_cache
def find_device(name: str) -> Device:
    """Only the module that is asked for is imported."""
    names = [each.name for each in pkgutil.iter_modules(__path__) if each.name not in ("base", "cache")]
    return import_module(f"{__name__}.{spelling(name, names, 'device')}").DEVICE
