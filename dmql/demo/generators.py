"""Generates the rows of the demo tables, using only `random()`, whose output is stable across Python versions."""

from bisect import bisect
from collections.abc import Sequence
from datetime import date, timedelta
from itertools import accumulate
from math import exp
from random import Random
from typing import Any

type Row = dict[str, Any]

_CUSTOMER_COUNT = 400


def _sample_choice[T](random: Random, choices: Sequence[T]) -> T:
    return choices[int(random.random() * len(choices))]


def _sample_noise(random: Random) -> float:
    """Return an approximately normal value between -1 and 1."""
    return (random.random() + random.random() + random.random()) / 1.5 - 1


# Orders: each has a few embedded itemset patterns and some independent items.

_ORDER_COUNT = 3_000
_START_DATE, _DAY_COUNT = date(2021, 1, 1), 1461
_YEARLY_GROWTH = 0.10
_SEASONAL_FACTORS = (0.75, 0.75, 0.9, 1.0, 1.1, 1.2, 1.2, 1.0, 0.9, 0.95, 1.1, 1.55)
# These sales multipliers model a street festival and road works.
_ANOMALOUS_MONTHS = {(2022, 9): 2.1, (2024, 5): 0.35}

# department: category: item: (price, independent purchase probability)
_PRODUCTS = {
    "fresh": {
        "dairy": {
            "milk": (1.20, 0.16),
            "butter": (2.40, 0.03),
            "yogurt": (0.90, 0.10),
            "parmesan": (4.50, 0.01),
            "cheddar": (3.20, 0.06),
            "eggs": (2.80, 0.10),
        },
        "bakery": {"bread": (1.80, 0.16), "croissants": (2.20, 0.04), "burger buns": (1.50, 0.01)},
        "produce": {
            "bananas": (1.10, 0.14),
            "apples": (2.00, 0.10),
            "tomatoes": (1.90, 0.07),
            "onions": (0.80, 0.06),
            "basil": (1.30, 0.01),
            "limes": (0.70, 0.02),
        },
        "meat": {"minced beef": (4.90, 0.02), "chicken": (5.50, 0.08), "bacon": (3.10, 0.03)},
    },
    "pantry": {
        "staples": {
            "pasta": (1.00, 0.03),
            "tomato sauce": (1.60, 0.02),
            "rice": (1.70, 0.06),
            "cereal": (3.00, 0.02),
            "jam": (2.30, 0.02),
            "ketchup": (2.10, 0.02),
        },
        "snacks": {
            "tortilla chips": (1.90, 0.02),
            "salsa": (2.20, 0.01),
            "chocolate": (1.50, 0.10),
            "biscuits": (1.30, 0.06),
        },
        "drinks": {
            "coffee": (5.20, 0.08),
            "tea": (2.60, 0.05),
            "beer": (6.50, 0.05),
            "red wine": (8.90, 0.03),
            "orange juice": (2.50, 0.07),
        },
    },
    "household": {
        "baby": {"diapers": (9.50, 0.005), "baby wipes": (2.00, 0.005)},
        "cleaning": {"dish soap": (1.80, 0.04), "paper towels": (2.90, 0.05)},
    },
}

# Per pattern: the probability that an order has it, and the conditional probability of each item.
_PATTERNS = (
    (0.13, {"pasta": 0.92, "tomato sauce": 0.85, "parmesan": 0.50, "basil": 0.25, "red wine": 0.25}),
    (0.14, {"bread": 0.90, "butter": 0.75, "jam": 0.35, "eggs": 0.30}),
    (0.11, {"cereal": 0.90, "milk": 0.90, "bananas": 0.35}),
    (0.09, {"tortilla chips": 0.92, "salsa": 0.80, "beer": 0.45, "limes": 0.25}),
    (0.08, {"diapers": 0.95, "baby wipes": 0.78, "beer": 0.30}),
    (0.05, {"minced beef": 0.90, "burger buns": 0.90, "cheddar": 0.50, "ketchup": 0.40, "onions": 0.40}),
)


def generate_items() -> list[Row]:
    return [
        {"item": item, "category": category, "department": department}
        for department, categories in _PRODUCTS.items()
        for category, products in categories.items()
        for item in products
    ]


def _sample_order_days(random: Random) -> list[int]:
    """Return each order's day offset. Stratified sampling keeps the seasonality visible in few orders."""
    weights = []
    for day in range(_DAY_COUNT):
        order_date = _START_DATE + timedelta(day)
        baseline = (1 + _YEARLY_GROWTH * day / 365) * _SEASONAL_FACTORS[order_date.month - 1]
        weights.append(baseline * _ANOMALOUS_MONTHS.get((order_date.year, order_date.month), 1))
    cumulative = list(accumulate(weights))
    return [bisect(cumulative, cumulative[-1] * (i + random.random()) / _ORDER_COUNT) for i in range(_ORDER_COUNT)]


def generate_sales(random: Random) -> list[Row]:
    categories = [category for department in _PRODUCTS.values() for category in department.values()]
    products = {item: entry for category in categories for item, entry in category.items()}
    rows = []
    for order_id, day in enumerate(_sample_order_days(random), 1001):
        customer_id = 1 + int(_CUSTOMER_COUNT * random.random() ** 1.6)
        basket: dict[str, None] = {}
        while not basket:
            candidates = [pair for rate, pattern in _PATTERNS if random.random() < rate for pair in pattern.items()]
            candidates += [(item, rate) for item, (_, rate) in products.items()]
            basket = dict.fromkeys(item for item, rate in candidates if random.random() < rate)
        order = {"order_id": order_id, "customer_id": customer_id, "date": _START_DATE + timedelta(day)}
        rows += [
            order | {"item": item, "quantity": 1 + int(4 * random.random() ** 4), "price": products[item][0]}
            for item in basket
        ]
    return rows


# Customers: four segments and a few outliers.

# Per segment: proportion; typical age, income, monthly visits, spend per visit and channel; P(children).
_SEGMENTS = (
    (0.36, 39, 68_000, 5, 95, "store", 0.92),
    (0.27, 23, 21_000, 13, 14, "app", 0.04),
    (0.21, 70, 33_000, 17, 22, "store", 0.03),
    (0.16, 46, 125_000, 2, 150, "delivery", 0.25),
)
_CHANNELS = ("app", "delivery", "store")
_OUTLIERS: dict[int, Row] = {
    58: {"spend": 410.0},  # a caterer
    171: {"income": 295_000},
    266: {"visits": 44},
    # A multivariate outlier: each value is typical, but the combination is not.
    333: {"age": 21, "income": 135_000, "visits": 19, "spend": 140.0},
}


def generate_customers(random: Random) -> list[Row]:
    rows = []
    for customer_id in range(1, _CUSTOMER_COUNT + 1):
        draw = random.random()
        segment = next((entry for entry in _SEGMENTS if (draw := draw - entry[0]) < 0), _SEGMENTS[-1])
        _, age, income, visits, spend, channel, children_rate = segment
        row = {
            "customer_id": customer_id,
            "age": round(age * (1 + 0.25 * _sample_noise(random))),
            "income": int(round(income * exp(0.4 * _sample_noise(random)), -2)),
            "visits": max(1, round(visits + (2 + 0.25 * visits) * _sample_noise(random))),
            "spend": round(spend * exp(0.45 * _sample_noise(random)), 2),
            "channel": channel if random.random() < 0.8 else _sample_choice(random, _CHANNELS),
            "children": "yes" if random.random() < children_rate else "no",
        }
        if random.random() < 0.02:
            row["income"] = None
        rows.append(row | _OUTLIERS.get(customer_id, {}))
    return rows


# Loans and applicants: a low score, a large amount and unemployment raise the default risk.

_LOAN_COUNT, _APPLICANT_COUNT = 2000, 200
_EMPLOYMENT = ("salaried",) * 7 + ("self-employed", "self-employed", "unemployed")
_HOUSING = ("own", "mortgage", "mortgage", "rent", "rent")
_PURPOSES = ("car", "car", "education", "home", "home", "business")
_NULL_RATES = {"income": 0.04, "housing": 0.02}


def generate_loans(random: Random) -> list[Row]:
    rows = []
    for loan_id in range(1, _LOAN_COUNT + 1):
        person = _generate_person(random)
        rate = 5 + (800 - person["credit_score"]) / 45 + person["term"] / 24 + 1.2 * _sample_noise(random)
        rate += 2.5 * (person["purpose"] == "business")
        outcome = "default" if random.random() < _compute_default_risk(person) else "repaid"
        row = {"loan_id": loan_id, **_add_nulls(person, random)}
        rows.append(row | {"interest_rate": round(rate, 2), "outcome": outcome})
    return rows


def generate_applicants(random: Random) -> list[Row]:
    rows = []
    for row_id in range(1, _APPLICANT_COUNT + 1):
        person = _generate_person(random)
        rate = 5 + (800 - person["credit_score"]) / 45 + person["term"] / 24
        rows.append({"applicant_id": row_id, **_add_nulls(person, random), "interest_rate": round(rate, 2)})
    return rows


def _generate_person(random: Random) -> Row:
    age, employment = 21 + int(45 * random.random()), _sample_choice(random, _EMPLOYMENT)
    income = (30_000 + 600 * age) * exp(0.9 * _sample_noise(random)) * (0.5 if employment == "unemployed" else 1)
    return {
        "age": age,
        "income": int(round(income, -2)),
        "employment": employment,
        "housing": _sample_choice(random, _HOUSING),
        "credit_score": int(670 + 180 * _sample_noise(random)),
        "purpose": _sample_choice(random, _PURPOSES),
        "amount": int(round(14_000 * exp(1.6 * _sample_noise(random)), -2)),
        "term": _sample_choice(random, (24, 36, 36, 60)),
    }


def _compute_default_risk(person: Row) -> float:
    if person["credit_score"] < 600:
        return 0.2 if person["housing"] == "own" else 0.88
    if person["employment"] == "unemployed":
        return 0.85 if person["amount"] > 12_000 else 0.15
    return 0.8 if person["amount"] > 25_000 and person["income"] < 55_000 else 0.05


def _add_nulls(person: Row, random: Random) -> Row:
    return person | {name: None for name, rate in _NULL_RATES.items() if random.random() < rate}


# Students: origin and GPA vary by field, and GPA increases with age.

REFERENCE_DATE = date(2025, 1, 1)
GRADUATE = ("M.Sc.", "M.Eng.", "MBA", "Ph.D.")
UNDERGRADUATE = ("freshman", "sophomore", "junior", "senior")

_GRADUATE_COUNT, _UNDERGRADUATE_COUNT = 300, 900
_MAJORS = {
    "Science": ("Biology", "Chemistry", "Mathematics", "Physics"),
    "Engineering": ("Civil Engineering", "Computer Science", "Electrical Engineering"),
    "Business": ("Accounting", "Finance", "Marketing"),
}
_DOMESTIC_CITIES = {"Canada": ("Calgary", "Halifax", "Montreal", "Ottawa", "Toronto", "Vancouver")}
_FOREIGN_CITIES = {
    "China": ("Beijing", "Shanghai"),
    "Germany": ("Berlin", "Munich"),
    "India": ("Delhi", "Mumbai"),
    "USA": ("Boston", "Seattle"),
}
# Per field: the master's degree, and its graduates' Ph.D. rate, foreign birth rate and mean GPA.
_FIELDS = {
    "Science": ("M.Sc.", 0.65, 0.30, 3.62),
    "Engineering": ("M.Eng.", 0.25, 0.80, 3.45),
    "Business": ("MBA", 0.04, 0.12, 3.25),
}


def generate_majors() -> list[Row]:
    return [{"major": major, "field": field} for field, majors in _MAJORS.items() for major in majors]


def generate_cities() -> list[Row]:
    return [
        {"birth_place": city, "country": country, "origin": "Canada" if country in _DOMESTIC_CITIES else "abroad"}
        for country, cities in (_DOMESTIC_CITIES | _FOREIGN_CITIES).items()
        for city in cities
    ]


def generate_students(random: Random) -> list[Row]:
    rows = []
    for number in range(1, _GRADUATE_COUNT + _UNDERGRADUATE_COUNT + 1):
        field = _sample_choice(random, list(_MAJORS))
        masters, doctoral_rate, foreign_rate, mean_gpa = _FIELDS[field]
        if number % ((_GRADUATE_COUNT + _UNDERGRADUATE_COUNT) // _GRADUATE_COUNT):
            status = _sample_choice(random, UNDERGRADUATE)
            age = 18 + UNDERGRADUATE.index(status) + 1.5 * random.random()
            foreign_rate, gpa = foreign_rate / 3, mean_gpa - 0.55 + 1.3 * _sample_noise(random)
        else:
            status = "Ph.D." if random.random() < doctoral_rate else masters
            age = 25 + 9 * random.random() if status == "Ph.D." else 22 + 5 * random.random()
            # Older graduates have a GPA of at least 3.0, which the programme requires.
            gpa = max(mean_gpa + 0.025 * (age - 26) + 0.6 * _sample_noise(random), 3.0 if age >= 25 else 2.7)
        row = {
            "name": f"Student {number:04}",
            "gender": _sample_choice(random, ("F", "M")),
            "major": _sample_choice(random, _MAJORS[field]),
            "birth_place": _sample_city(random, foreign_rate),
            "birth_date": REFERENCE_DATE - timedelta(int(age * 365.25)),
        }
        rows.append(row | {"status": status, "gpa": round(min(gpa, 4.0), 2)})
    return rows


def _sample_city(random: Random, foreign_rate: float) -> str:
    countries = _FOREIGN_CITIES if random.random() < foreign_rate else _DOMESTIC_CITIES
    return _sample_choice(random, _sample_choice(random, list(countries.values())))
