"""JSON extraction from 100 labelled rows, beside TRL's `SFTTrainer`. Both tune SmolLM2-135M-Instruct on their defaults.

    python benchmarks/text_tune_labels.py {people,orders} [--trl-python ENV/bin/python] [--seeds 0 1 2] [--lora]

Each of two tests has 100 rows, in sentence templates that training never saw. In the second, so are the values. Each
side has a process to itself, on one core, and is timed from loading the model to the end of training. Its saved model
then answers through plain `generate`, greedily. The defaults were chosen on `people`.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time

from measure import print_head, print_row, use_one_core

MODEL, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 100


def words(text):
    return [each.replace("_", " ") for each in text.split()]


PEOPLE = {
    "ask": "Extract the name, age and city as JSON.",
    "values": {
        "name": words(
            "Alice Bruno Chen Dana Elif Farid Greta Hugo Ines Jamal Kira Liam Mona Nils Omar Priya Quinn Rosa Sven "
            "Tara Umar Vera Wendy Yusuf Zoe Anton Bella Carlos Diego Emma Felix Gina Hana Ivan Julia Kofi Lena Marco "
            "Nina Oscar"
        ),
        "age": list(range(18, 90)),
        "city": words(
            "Paris Lagos Lima Oslo Tokyo Cairo Denver Porto Delhi Quito Seoul Dublin Austin Hanoi Milan Perth Accra "
            "Boston Geneva Krakow Nairobi Madrid Toronto Vienna Osaka Bogota Leeds Naples Riga Seattle Tunis Zurich"
        ),
    },
    "seen": [
        "{name} is {age} years old and lives in {city}.",
        "Meet {name}, {age}, from {city}.",
        "In {city} there lives a {age}-year-old called {name}.",
        "At {age}, {name} finally moved to {city}.",
        "Our new colleague {name} (age {age}) is based in {city}.",
        "{city} resident {name} turned {age} last week.",
        "My name is {name}. I am {age} and my home is {city}.",
        "The caller, aged {age}, gave the name {name} and an address in {city}.",
    ],
    "unseen": [
        "Having just turned {age}, {name} is leaving a flat in {city}.",
        "From {city} comes {name}, who is {age}.",
        "We interviewed {name} in {city}; the applicant is {age}.",
        "Patient record: {age} years, registered in {city} under the name {name}.",
        "Everyone in {city} knows {name}, still running marathons at {age}.",
    ],
}
ORDERS = {
    "ask": "Extract the item, quantity and day as JSON.",
    "values": {
        "item": words(
            "chairs lamps notebooks batteries towels mugs cables helmets candles printers blankets ladders spoons "
            "monitors pillows staplers buckets envelopes desk_fans paper_cups coffee_filters light_bulbs gloves "
            "routers folders kettles mirrors brushes water_bottles door_mats hammers scarves"
        ),
        "quantity": list(range(2, 200)),
        "day": words("Monday Tuesday Wednesday Thursday Friday Saturday Sunday"),
    },
    "seen": [
        "Please send {quantity} {item} by {day}.",
        "We need {item} on {day}, {quantity} of them.",
        "{day} delivery: {quantity} {item}.",
        "Could you ship us {quantity} {item}? {day} would be ideal.",
        "Order for {item}, quantity {quantity}, due {day}.",
        "By {day} the office should receive {quantity} {item}.",
        "I would like to buy {item}. Make it {quantity}, to arrive {day}.",
        "Put me down for {quantity} {item} this {day}, thanks.",
    ],
    "unseen": [
        "The warehouse expects {quantity} {item} no later than {day}.",
        "Before {day} is over, get me {quantity} {item}.",
        "We ran out of {item}, so bring {quantity} on {day}.",
        "Reserve {quantity} {item}; I will collect them {day} morning.",
        "For the fair on {day} we are short of {item}: {quantity} should do.",
    ],
}
TASKS = {"people": PEOPLE, "orders": ORDERS}


def rows_of(task, split, seed, *, new_values=False):
    """A quarter of each long list is kept for the `new_values`."""
    generator, rows = random.Random(f"{split} {seed}"), []
    for _ in range(ROWS):
        record = {}
        for field, values in task["values"].items():
            own = [each for place, each in enumerate(values) if (place % 4 == 0) == new_values]
            record[field] = generator.choice(own if len(values) > 10 else values)
        sentence = generator.choice(task[split]).format(**record)
        rows.append({"prompt": f"{task['ask']}\n{sentence}", "completion": json.dumps(record)})
    return rows


def message(role, content):
    return [{"role": role, "content": content}]


def train_upswing(rows, flags, folder):
    from upswing import text

    tune, began = text.tune, time.process_time()
    tuned = tune(MODEL, rows, lora_rank=8 if flags.lora else None, seed=flags.seeds[0], progress=False)
    seconds = time.process_time() - began
    tuned.save_pretrained(folder)
    return seconds


def train_trl(rows, flags, folder):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    chats = [
        {"prompt": message("user", r["prompt"]), "completion": message("assistant", r["completion"])} for r in rows
    ]
    config = SFTConfig(folder, use_cpu=True, seed=flags.seeds[0], save_strategy="no")
    began, adapters = time.process_time(), LoraConfig(r=8, target_modules="all-linear") if flags.lora else None
    trainer = SFTTrainer(MODEL, args=config, train_dataset=Dataset.from_list(chats), peft_config=adapters)
    trainer.train()
    seconds = time.process_time() - began
    trainer.save_model(folder)
    return seconds


def exact_share(folder, rows):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, chats = AutoTokenizer.from_pretrained(MODEL), [message("user", row["prompt"]) for row in rows]
    tokenizer.padding_side = "left"
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=32, do_sample=False, use_cache=True)
    answers = tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return sum(answer == row["completion"] for answer, row in zip(answers, rows, strict=True)) / len(rows)


def run_side(flags):
    task, train = TASKS[flags.task], {"upswing": train_upswing, "trl": train_trl}[flags.side]
    with tempfile.TemporaryDirectory() as folder:
        seconds = train(rows_of(task, "seen", flags.seeds[0]), flags, folder)
        tests = [rows_of(task, "unseen", flags.seeds[0], new_values=new) for new in (False, True)]
        print("\n" + json.dumps([seconds, *(exact_share(folder, rows) for rows in tests)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--trl-python", help="The Python of an environment that has TRL. It runs the first seed.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--side", choices=("upswing", "trl"), help="Run only this one, and print JSON.")
    flags = parser.parse_args()
    if flags.side:
        return run_side(flags)

    use_one_core()
    runs = [("upswing", sys.executable, seed) for seed in flags.seeds]
    runs += [("trl", flags.trl_python, flags.seeds[0])] if flags.trl_python else []
    print_head(flags.task, "Seed", "CPU seconds", "Exact on new templates", "With new values too")
    for side, python, seed in runs:
        command = [python, __file__, *sys.argv[1:], "--side", side, "--seeds", str(seed)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        seconds, *shares = json.loads(output.splitlines()[-1])
        print_row(side, seed, f"{seconds:.0f}", *(f"{share:.0%}" for share in shares))
    return None


if __name__ == "__main__":
    main()
