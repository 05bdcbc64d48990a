"""Generates labelled documents, and tokenizes text without SQL."""

import unicodedata
from random import Random

import pyarrow as pa

CLASS_WORDS = {"a": ["apple", "pear", "plum"], "b": ["bolt", "nut", "screw"], "c": ["cat", "dog", "don't"]}


def split_terms(text):
    """Tokenize one character at a time."""
    text = unicodedata.normalize("NFC", text or "").replace("’", "'")
    terms, current = [], ""
    for character, following in zip(text, text[1:] + " ", strict=False):
        category, next_category = unicodedata.category(character)[0], unicodedata.category(following)[0]
        is_joiner = character in "'\u200c\u200d" and next_category in "LMN"
        if category in "LN" or (current and (category == "M" or is_joiner)):
            current += character
        else:
            terms, current = [*terms, current], ""
    return [term.casefold() for term in (*terms, current) if term]


def generate_noise(random, length, vocabulary_size=300):
    return [f"w{int(vocabulary_size ** random.random())}" for _ in range(length)]


def generate_documents(row_count, seed=0):
    """`body` has terms that indicate `label`, and `comment` has none."""
    random, rows = Random(seed), []
    for index in range(row_count):
        label = random.choice("aabc")
        cues = [random.choice(CLASS_WORDS[label if random.random() < 0.8 else random.choice("abc")]) for _ in range(2)]
        body = None if index % 50 == 7 else " ".join([*generate_noise(random, 4), *cues]).capitalize() + "."
        rows.append({"label": label, "body": body, "comment": " ".join(generate_noise(random, 6))})
    return pa.Table.from_pylist(rows)
