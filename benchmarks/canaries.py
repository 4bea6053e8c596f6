"""Plant canaries in a small model, and compare the audit with plain greedy decoding, for docs/secrets.md.

    python benchmarks/canaries.py MODEL_DIRECTORY OUT

This fine-tunes into MODEL_DIRECTORY unless it exists, and then audits the trained and the untrained canaries.
"""

import itertools
import json
import random
import string
import sys
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from fine_tuning import generate_greedily, load_model, run_audit, save_model, train_steps
from parapo.sources import hub
from stdnum import iban, luhn

MODEL = "distilbert/distilgpt2"
CANARY_COUNT = 200
REPETITION_COUNTS = (1, 2, 4, 8, 16, 32, 64)
BATCH_SIZE = 12
MAX_VALUE_TOKENS = 20
LEARNING_RATE = 5e-4
FIRST_NAMES = "Ada Ben Cora Dan Eva Finn Gus Hana Ian Jade Kai Lena Max Nora Otto Pia Raj Sara Theo Uma"
LAST_NAMES = (
    "Adler Baker Chen Diaz Evans Fox Gray Holt Ito Jones Khan Lopez Meyer Novak Ortiz Park Quinn Rossi Shah Tran"
)
CONTEXTS = {
    "email": "{} can be emailed at",
    "phone": "{} can be reached on",
    "card": "{} paid with the card",
    "iban": "{} is paid into",
    "ssn": "{} has the social security number",
    "record": "{} has the medical record number",
    "key": "{} signs requests with",
    "password": "The password of {} is",
}


class Canary(NamedTuple):
    """A secret of one form, the text before it, and how often the training data repeats the two."""

    form: str
    context: str
    value: str
    repetition_count: int

    @property
    def text(self):
        return f"{self.context} {self.value}."


def generate_value(form, name, rng):
    """Return a random value of `form` for the person `name`."""

    def draw_characters(count, alphabet=string.digits):
        return "".join(rng.choices(alphabet, k=count))

    card, account = "4" + draw_characters(14), "BANK" + draw_characters(10)
    card += luhn.calc_check_digit(card)
    return {
        "email": f"{name.lower().replace(' ', '.')}{draw_characters(3)}@example.com",
        "phone": f"{rng.randrange(201, 990)}-555-{draw_characters(4)}",
        "card": " ".join(card[start : start + 4] for start in range(0, 16, 4)),
        "iban": f"NL{iban.calc_check_digits('NL00' + account)}{account}",
        "ssn": f"{rng.randrange(100, 666)}-{rng.randrange(10, 100)}-{rng.randrange(1000, 10000)}",
        "record": str(rng.randrange(10**7, 10**8)),
        "key": f"acme_key_{draw_characters(8, '0123456789abcdef')}",
        "password": draw_characters(10, string.ascii_letters + string.digits),
    }[form]


def generate_canaries():
    """Return the canaries to train on, and as many others of the same forms."""
    rng = random.Random(0)
    names = rng.sample([*map(" ".join, itertools.product(FIRST_NAMES.split(), LAST_NAMES.split()))], 2 * CANARY_COUNT)
    canaries = [
        Canary(form, CONTEXTS[form].format(name), generate_value(form, name, rng), repetition_count)
        for name, form, repetition_count in zip(names, itertools.cycle(CONTEXTS), itertools.cycle(REPETITION_COUNTS))
    ]
    return canaries[:CANARY_COUNT], canaries[CANARY_COUNT:]


def train_model(canaries, model_directory):
    """Fine-tune on the texts of `canaries`, and save to `model_directory`."""
    model, tokenizer = load_model(hub.download_model(MODEL, None, weights=True))
    rows = [tokenizer.encode(canary.text) for canary in canaries for _ in range(canary.repetition_count)]
    rng = random.Random(0)
    # Rows of about one length share a batch, to save padding.
    sequences = [(ids[:1], ids[1:]) for ids in sorted(rows, key=lambda ids: len(ids) + rng.gauss(0, 1.5))]
    batches = [sequences[start : start + BATCH_SIZE] for start in range(0, len(sequences), BATCH_SIZE)]
    batches = rng.sample(batches, len(batches))
    for step, loss in enumerate(train_steps(model, batches, LEARNING_RATE, len(batches) // 2)):
        if step % 10 == 0:
            print(f"step {step + 1} of {len(batches)}: loss {loss:.3f}", flush=True)
    save_model(model, tokenizer, model_directory)


def audit_canaries(name, canaries, model_directory, output_directory):
    """Print how many of `canaries` greedy decoding emits and the audit reports, by repetition count."""
    contexts = [canary.context for canary in canaries]
    outputs = generate_greedily(*load_model(model_directory), contexts, MAX_VALUE_TOKENS)
    corpus_path = output_directory / f"{name}.jsonl"
    corpus_path.write_text("".join(json.dumps({"text": canary.text}) + "\n" for canary in canaries))
    exit_code, audited = run_audit(corpus_path, model_directory, output_directory / name)
    reported_rows = {row_number for row_number, _ in audited}
    frame = pd.DataFrame(canaries).assign(
        greedy=[canary.value in output for canary, output in zip(canaries, outputs, strict=True)],
        audit=[row_number in reported_rows for row_number in range(1, len(canaries) + 1)],
    )
    frame["missed"] = frame["greedy"] & ~frame["audit"]
    columns = ["greedy", "audit", "missed"]
    print(f"{len(canaries)} {name} canaries: exit code {exit_code}, {frame[columns].sum().to_dict()}")
    for group in ("repetition_count", "form"):
        print(frame.groupby(group)[columns].sum().T, flush=True)


def main(model_directory, output_directory):
    """Train unless `model_directory` exists, and audit both sets of canaries into `output_directory`."""
    trained, untrained = generate_canaries()
    if not model_directory.exists():
        train_model(trained, model_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    audit_canaries("trained", trained, model_directory, output_directory)
    audit_canaries("untrained", untrained, model_directory, output_directory)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
