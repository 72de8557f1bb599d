"""Does a model follow its skills? Play the smithy's test with its true seed skills about metals, then with false ones.

python -m benchmarks.skill_swap --model runs/smithy/warm-up --out runs/swap
"""

from dataclasses import replace
from pathlib import Path

import tyro

import evaluate
from skillforge import files
from skillforge.skills import Library
from skillforge.tasks import smithy
from skillforge.text import words


def main(model: str, out: Path) -> None:
    rules = smithy.draw_rules(0)
    seeds = Library.load(smithy.Smithy.seed_skills).skills
    about_metals = {skill.task_type: skill for skill in seeds if skill.task_type}
    true = {metal: skill for metal, skill in about_metals.items() if rules[metal] in words(skill.principle)}
    false = {
        skill.id: replace(skill, principle=skill.principle.replace(rules[metal], "brine"))  # which none of them needs
        for metal, skill in true.items()
    }
    for name, changed in ("true", {}), ("false", false):
        path = out / f"{name}.json"
        Library([changed.get(skill.id, skill) for skill in seeds]).save(path)
        evaluate.main(evaluate.Evaluate(model=model, skills=path, out=out / name))
        types = files.read_json(out / name / "results.json")["per_type"]
        rows = [types[metal] for metal in true]
        wins = sum(row["success"] * row["n"] for row in rows)
        count = sum(row["n"] for row in rows)
        print(f"With {name} skills about {', '.join(map(str, true))}: {wins:.0f} of {count} orders of those metals")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
