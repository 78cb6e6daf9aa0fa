"""The learnt policy against simpler methods: the baselines, which one a run keeps, and the report."""
