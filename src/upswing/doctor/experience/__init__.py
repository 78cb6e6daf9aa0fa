"""Ties the samples in a loss to the env's steps, and checks what the loop computes from them.

`journal` keeps the steps and `readings` what the networks were shown. `decisions` joins the two while the loop acts,
and `rounds` while it learns. `sheet` lays one rollout out as arrays, `search` and `recurrence` find the rule that its
numbers obey, `ends` sees where the rule breaks, and `diagnosis` says whether any sound estimator has it. `audit` runs
them all, in the rounds that `shifts` picks.
"""
