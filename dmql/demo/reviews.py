"""Generates the demo's reviews: sentences about four subjects, whose sentiment follows the rating."""

from random import Random

_REVIEW_COUNT = 400
_SUBJECTS = (
    (
        ("the delivery", "the courier", "the parcel", "shipping"),
        ("was fast", "came early", "was on time"),
        ("was late", "was slow", "never came"),
    ),
    (
        ("the bread", "the fruit", "the milk", "the cheese"),
        ("tasted fresh", "tasted delicious", "smelled fresh"),
        ("tasted stale", "tasted sour", "smelled stale"),
    ),
    (
        ("the staff", "the cashier", "the manager", "the service"),
        ("seemed friendly", "seemed helpful", "answered politely"),
        ("seemed rude", "ignored me", "didn't help"),
    ),
    (
        ("the price", "the bill", "the fee", "the total"),
        ("is fair", "is low", "is a bargain"),
        ("is too high", "is wrong", "is expensive"),
    ),
)
_ENDINGS = ("", "", " today", " again", " this week", " as usual")


def generate_reviews(random: Random) -> list[dict[str, object]]:
    rows = list[dict[str, object]]()
    for review_id in range(1, _REVIEW_COUNT + 1):
        rating, (nouns, praise, complaints) = random.choice((1, 2, 3, 4, 4, 5, 5)), random.choice(_SUBJECTS)
        praise_probability = (0.02, 0.08, 0.3, 0.9, 0.98)[rating - 1]
        first, second = (
            f"{noun} {random.choice(praise if random.random() < praise_probability else complaints)}"
            for noun in random.sample(nouns, 2)
        )
        body = f"{first.capitalize()}, and {second}{random.choice(_ENDINGS)}."
        rows.append({"review_id": review_id, "rating": rating, "body": body})
    return rows
