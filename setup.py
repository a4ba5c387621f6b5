"""The C kernels. Where one cannot be built, its Python twin is used."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup

kernels = [
    Extension(
        ".".join(source.with_suffix("").parts[1:]),
        [source.as_posix()],
        depends=sorted(header.as_posix() for header in source.parent.glob("*.h")),
        py_limited_api=True,
        optional=True,
    )
    for source in sorted(Path("src").rglob("*.c"))
]

# A build of Python without the GIL has no stable ABI.
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup()
else:
    setup(ext_modules=kernels, options={"bdist_wheel": {"py_limited_api": "cp311"}})
