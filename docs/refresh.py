"""Rewrite the docs' lists of rules, tasks and functions from the registries: make docs"""

import inspect
import re
import textwrap
from pathlib import Path

import fastgtd
from fastgtd.algorithms import RULES
from fastgtd.tracing.guards import allowed_names

DOCS = Path(__file__).parent


def markdown(header, rows):
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |" for cells in lines)


def filled(page, sections):
    """The page's text, with each section put between `<!-- its name -->` and `<!-- end -->`."""
    text = (DOCS / page).read_text(encoding="utf-8")
    for name, content in sections.items():
        before, _, after = re.split(f"(?<=<!-- {name} -->\n)(.*?)(?=<!-- end -->)", text, maxsplit=1, flags=re.S)
        text = f"{before}{content}\n{after}"
    return text


def fill(page, sections):
    (DOCS / page).write_text(filled(page, sections), encoding="utf-8")


def code(text):
    return f"`{text}`" if text else ""


def rule_table(*kinds):
    def equations(name):
        return "<br>".join(inspect.getdoc(RULES[name].function).splitlines()[2:])

    rules = fastgtd.list_algorithms().set_index("name").loc[list(RULES)]
    rows = [
        [code(row.Index), row.description, equations(row.Index), code(row.parameters)]
        for row in rules[rules["learns"].isin(kinds)].itertuples()
    ]
    return markdown(["Name", "Method and source", "Update", "Parameters"], rows)


def registry_sections():
    tasks = [[code(row.name), row.description, code(row.parameters)] for row in fastgtd.list_tasks().itertuples()]
    studies = [[code(row.name), row.description] for row in fastgtd.list_studies().itertuples()]
    return {
        "algorithms.md": {"rules": rule_table("state_values")},
        "control.md": {"rules": rule_table("action_values", "optimal_values")},
        "extending.md": {"functions": textwrap.fill(", ".join(map(code, allowed_names())), 120)},
        "tasks.md": {"tasks": markdown(["Name", "Task and source", "Parameters"], tasks)},
        "studies.md": {"studies": markdown(["Name", "Study"], studies)},
    }


if __name__ == "__main__":
    for page, sections in registry_sections().items():
        fill(page, sections)
