"""Learn which few-shot examples to put in a prompt, and find out whether that was worth it.

`fitting.py` is a run from end to end. The folders build on one another in this order: data, models, rewards, learning,
evaluation, commands.
"""

import lazy_loader

# The names stand in __init__.pyi. Each is imported on first use, so that its settings can be read without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
