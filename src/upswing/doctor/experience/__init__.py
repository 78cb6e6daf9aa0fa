"""Ties the samples in a loss to the env's steps, and checks what the loop computes from them.

An iteration is one turn of the loop: it acts, and then learns. `env_steps` keeps the steps and `input_rows` what the
networks were shown. `acting` joins the two while the loop acts, and `iterations` while it learns. `samples` and
`scoring` ask whether the loss has what really happened. `step_table` lays one iteration out as arrays, `search` and
`recurrence` find the rule that its numbers obey, and `episode_ends` where it breaks. With no rule, `agreement` measures
them against the rewards. `diagnosis` says whether a sound estimator would give them, and `rule` runs them all.
"""
