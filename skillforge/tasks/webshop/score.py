"""The score of a purchase: how many of the goal's wishes it meets, and whether it is the right kind of thing."""

from collections.abc import Sequence

from rapidfuzz import fuzz, utils

from skillforge.tasks.webshop.goals import Goal, Option
from skillforge.tasks.webshop.products import Product

LATIN_1 = dict.fromkeys(range(128, 256))  # thefuzz drops these characters before it compares
COLOURS = """alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy
camel camo caramel champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral cranberry cream
crystal dark denim eggplant elephant espresso fuchsia gold granite grape graphite grass gray green grey heather indigo
ivory ivy khaki lavender lemon leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor
mushroom mustard natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal rust sand sapphire
seashell silver skull slate steel stone stonewash sunflower tan taupe teal tiger turquoise violet walnut wheat white
wine yellow""".split()  # noqa: SIM905


def _plain(text: str) -> str:
    return utils.default_process(text.translate(LATIN_1))


def matches(wanted: str, candidates: Sequence[str]) -> bool:
    for candidate in candidates:
        likeness = fuzz.token_set_ratio(_plain(wanted), _plain(candidate))  # 0 to 100
        if round(likeness) > 85:
            return True
    return False


def as_colour(option: Option) -> str:
    """`in` finds part of a value, but only a whole member of a pair: that is why some goals cannot be won."""
    for colour in COLOURS:
        if colour in option:
            return colour
    return str(option)


def has_attribute(product: Product, attribute: str) -> bool:
    if matches(attribute, product.attributes):
        return True
    texts = [product.title, " ".join(product.bullets), product.description]
    return any(attribute in text.lower() for text in texts)


def type_factor(bought: Product, wanted: Product) -> float:
    """How far the purchase is the right kind of thing."""
    shared_nouns = set(bought.nouns) & set(wanted.nouns)
    share = len(shared_nouns) / len(wanted.nouns) if wanted.nouns else 0.2
    if share == 0:
        return 0.0
    if share < 0.1:
        return 0.1
    shared_levels = set(bought.levels) & set(wanted.levels)
    same_shelf = bought.query == wanted.query or len(shared_levels) >= 2
    if same_shelf or share > 0.2:
        return 1.0
    return 0.5


def purchase_score(goal: Goal, wanted: Product, bought: Product, chosen: Sequence[str], price: float) -> float:
    values = [as_colour(value) for value in chosen]
    met = [has_attribute(bought, attribute) for attribute in goal.instruction.attributes]
    met += [matches(as_colour(option), values) for option in goal.options]
    met.append(price <= goal.limit)
    return type_factor(bought, wanted) * (sum(met) / len(met))
