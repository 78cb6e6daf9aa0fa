"""Two turns with a tool, learnt from the reward alone by SmolLM2-135M-Instruct on the default settings.

    python benchmarks/text_tune_tools.py {lockers,stock} [--steps 30] [--seed 0]

The model must call a tool for the thing that it is asked about, and then report what the tool said. The tool's answer
is drawn anew for each episode, so it cannot be guessed. The prompt describes the tool, and shows one use of it.
Success is judged greedily, on 60 questions about things, and in words, that training never saw.
"""

import argparse
import random
import re
import time

import torch
from measure import print_head, print_row
from text_tune_labels import MODEL, ORDERS, PEOPLE

from upswing import text

TASKS = {
    "lockers": {
        "tool": "locker",
        "system": "To find a locker number, reply only with locker(NAME). Then tell the user what it returns.",
        "example": ("Tom", "Tom's locker is number {}."),
        "things": PEOPLE["values"]["name"],
        "seen": ["Which locker does {} have?", "Find the locker of {}.", "I need {}'s locker number."],
        "unseen": ["What is the number of the locker that {} uses?", "{} forgot the locker number. Can you help?"],
    },
    "stock": {
        "tool": "count",
        "system": "To count a product, reply only with count(PRODUCT). Then tell the user what it returns.",
        "example": ("pens", "We have {} pens."),
        "things": ORDERS["values"]["item"],
        "seen": ["How many {} do we have?", "Check the stock of {}.", "Count the {} for me."],
        "unseen": ["What number of {} is left?", "Are we low on {}? Give me the figure."],
    },
}


class Desk:
    """Success is the right call and nothing else, and then the tool's number and no other."""

    def reset(self, tool, thing, seed):
        self.call, self.number, self.has_called = f"{tool}({thing})", str(random.Random(seed).randint(100, 999)), False

    def step(self, reply):
        if self.has_called:
            return None, float(set(re.findall(r"\d+", reply)) == {self.number}), True
        self.has_called = reply.strip() == self.call
        return {"role": "tool", "content": f"{self.call} returned {self.number}"}, 0.0, not self.has_called


def rows_of(task, split):
    things = [each for place, each in enumerate(task["things"]) if (place % 4 == 0) == (split == "unseen")]
    pairs = [(thing, question.format(thing)) for thing in things for question in task[split]]
    (example, answer), call = task["example"], f"{task['tool']}({task['example'][0]})"
    turns = task["system"], task["seen"][0].format(example), call, f"{call} returned 214", answer.format(214)
    roles = "system", "user", "assistant", "tool", "assistant"
    opening = [{"role": role, "content": content} for role, content in zip(roles, turns, strict=True)]
    return [
        {"prompt": [*opening, {"role": "user", "content": question}], "tool": task["tool"], "thing": thing}
        for thing, question in (pairs if split == "seen" else (pairs * 4)[:60])
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    torch.set_num_threads(1)

    train, test = (rows_of(TASKS[flags.task], split) for split in ("seen", "unseen"))
    print_head(flags.task, "Success", "CPU seconds")
    for title, steps in (("Untuned", 0), ("Tuned", flags.steps)):
        began = time.process_time()
        tuned = text.tune(MODEL, train, env=Desk, steps=steps, seed=flags.seed)
        seconds = time.process_time() - began
        print_row(title, f"{tuned.evaluate(test, env=Desk)['reward']:.0%}", f"{seconds:.0f}")
    for message in tuned.play(test[:1], Desk, temperature=0)[0][5:]:
        print(f"{message['role']}: {message['content']}")


if __name__ == "__main__":
    main()
