"""The C kernel of TFRecords. Where it cannot be built, its Python twin is used."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

FOLDER = "src/ladle/sources/formats/tfrecord"

kernel = Extension(
    "ladle.sources.formats.tfrecord._kernel",
    [f"{FOLDER}/_kernel.c"],
    depends=sorted(glob(f"{FOLDER}/*.h")),
    py_limited_api=True,
    optional=True,
)

# A build of Python without the GIL has no stable ABI.
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup()
else:
    setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
