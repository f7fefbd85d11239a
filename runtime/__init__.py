"""Loads and calls compiled kernels."""

from .device import DeviceArray
from .kernel import Kernel, SlowPathWarning, load

__all__ = ["DeviceArray", "Kernel", "SlowPathWarning", "load"]
