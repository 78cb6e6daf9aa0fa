"""Ties the samples in a loss to the env's steps, and checks what the loop computes from them.

`journal` keeps the steps and `readings` what the networks were shown. `decisions` joins the two while the loop acts,
and `ties` while it learns. `sheet` lays one rollout out as arrays, `recurrence` finds the rule that its numbers
obey, and `diagnosis` says whether any sound estimator has that rule. `audit` runs them all.
"""
