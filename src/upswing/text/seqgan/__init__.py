"""A small recurrent generator: pretrained on a file of lines, then trained by REINFORCE (Yu et al. 2017)."""
