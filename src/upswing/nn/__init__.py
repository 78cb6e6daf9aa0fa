"""The layers of a policy. The two named here can be used on their own."""

import lazy_loader

# The names stand in __init__.pyi. Each is imported on first use, so that its settings can be read without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
