"""The engine that runs any module on any device, with autograd."""
