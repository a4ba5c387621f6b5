"""The C kernel. Where it cannot be built, its twins in Python are used."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup

kernel = Extension(
    "ladle._kernel",
    ["kernel/module.c"],
    depends=sorted(header.as_posix() for header in Path("kernel").rglob("*.h")),
    py_limited_api=True,
    optional=True,
)

# A build of Python without the GIL has no stable ABI.
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup()
else:
    setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
