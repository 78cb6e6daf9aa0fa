"""The usual preparation of the standard tasks that need one."""
