"""Prints the settings reference from the declarations. `make docs` stores it."""

from selfreg_ray.methods.registry import METHODS, load_method
from selfreg_ray.methods.template import flow
from selfreg_ray.spec.schema import Data, Resources, Search, Source
from selfreg_ray.spec.settings import declared

SECTIONS = {"data": Data, "One set under data": Source, "search": Search, "resources": Resources}


def table(title, section, searchable):
    header = ["Key", "Default", *["Range in `selfreg init`"] * searchable, "Meaning"]
    lines = [f"\n## {title}\n", f"| {' | '.join(header)} |", "| --- " * len(header) + "|"]
    for name, field in section.model_fields.items():
        search = declared(field, "search")
        when = "".join(f" Only with `{k}: {flow(v)}`." for k, v in declared(field, "when").items())
        cells = [f"`{name}`", "required" if field.is_required() else f"`{flow(field.default)}`"]
        cells += [f"`{flow(search)}`" if search else ""] * searchable
        lines.append(f"| {' | '.join(cells)} | {field.description}{when} |")
    return "\n".join(lines)


print("# Settings\n\nGenerated from the declarations by `make docs`. See also [the spec](spec.md).")
for title, section in SECTIONS.items():
    print(table(title, section, False))
for method in METHODS:
    print(table(f"params of {method}", load_method(method).settings_type, True))
