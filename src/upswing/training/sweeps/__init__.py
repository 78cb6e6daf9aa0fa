"""A search for good settings: Optuna proposes and prunes, and a process on each core trains."""
