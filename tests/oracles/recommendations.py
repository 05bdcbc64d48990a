"""Item-to-item scores and top-N recommendations, by their definitions."""

from collections import Counter
from fractions import Fraction
from itertools import permutations

EXPONENTS = {"balanced": (1 / 2, 1 / 4, 0), "similarity": (3 / 8, 3 / 8, 0), "popularity": (1 / 8, 0, 3 / 4)}


def compute_scores(baskets, scorer):
    baskets = [basket for basket in baskets if basket]
    weights = [Fraction(1, max(len(basket) - 1, 1)) for basket in baskets]
    item_weights, pair_weights = Counter(), Counter()
    for basket, weight in zip(baskets, weights, strict=True):
        item_weights.update(dict.fromkeys(basket, weight))
        pair_weights.update(dict.fromkeys(permutations(basket, 2), weight))
    prior = 3 * sum(weights) / max(len(weights), 1)
    forward, backward, support = EXPONENTS[scorer]
    return {
        (a, b): (weight / (item_weights[a] + prior)) ** forward
        * (weight / (item_weights[b] + prior)) ** backward
        * (item_weights[b] / sum(weights)) ** support
        for (a, b), weight in pair_weights.items()
    }


def list_best_sellers(baskets):
    counts = Counter(item for basket in baskets for item in basket)
    return sorted(counts, key=lambda item: (-counts[item], item))


def recommend_items(scores, best_sellers, basket, top):
    """Return (item, score, reason). The stable sorts leave ties in the order of `best_sellers`."""
    rows = []
    for item in best_sellers:
        if item not in basket:
            votes = {
                source: scores[source, item] for source in best_sellers if source in basket and (source, item) in scores
            }
            reason = f"{max(votes, key=votes.get)} => {item}" if votes else "best seller"
            rows.append((item, round(sum(votes.values()), 6), reason))
    return sorted(rows, key=lambda row: -row[1])[:top]
