"""What Python's, NumPy's and Gymnasium's own functions do. Importing this adds every module here to the rules."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
