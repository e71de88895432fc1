import re
from itertools import product

import torch


def spelt_out(table):
    """A table of names with `{a,b}` and `{0..3}` in them, with one entry for each name."""
    entries = {}
    for pattern, value in table.items():
        parts = re.split(r"\{(.*?)\}", pattern)
        choices = [_options(part) if position % 2 else [part] for position, part in enumerate(parts)]
        entries |= {"".join(choice): value for choice in product(*choices)}
    return entries


def _options(text):
    first, dots, last = text.partition("..")
    return [str(n).zfill(len(first)) for n in range(int(first), int(last) + 1)] if dots else text.split(",")


def randomized(model, std=0.2):
    """Default initializations hide a wrong mapping: gains are all 1 and biases all 0."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=std, generator=generator)
    return model.eval()
