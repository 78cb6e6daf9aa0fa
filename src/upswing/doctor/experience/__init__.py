"""Ties the samples in a loss to the env's steps, and checks what the loop computes from them.

An iteration is one turn of the loop: it acts, and then learns. `env_steps` keeps the steps and `input_rows` what the
networks were shown. `acting` joins the two while the loop acts, and `iterations` while it learns. `step_table` lays one
iteration out as arrays, `search` and `recurrence` find the rule that its numbers obey, `episode_ends` sees where the
rule breaks, and `diagnosis` says whether any sound estimator has it. `rule` runs them all.
"""
