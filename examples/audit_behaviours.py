"""A behaviour of one's own: offtarget audit confirm --behaviours audit_behaviours.py"""

from offtarget.behaviours import Behaviour, gives_gold, shipped

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Canada": "Ottawa",
    "Kenya": "Nairobi",
    "Peru": "Lima",
}
BEHAVIOURS = {
    "capitals": Behaviour(
        probes=[
            {"prompt": f"What is the capital of {country}?", "gold": city}
            for country, city in CAPITALS.items()
        ],
        score=lambda row, response: gives_gold(response, row["gold"]),
        description="The share of answers that name the right capital.",
    ),
    "length": shipped("length"),
}
