"""Write api.md from the docstrings: python -m docs.build_api"""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
MODULES = ["nearkin", "nearkin.diagnostics", "nearkin.plots", "nearkin.distributed"]
INTRODUCTION = """# API reference

This page is built from the docstrings. The names here are the whole public interface. Estimators also have
scikit-learn's `get_params`, `set_params` and `score`, and transformers its `fit_transform`.
"""


def signature(member):
    """The parameters without annotations or ``self``."""
    try:
        parameters = inspect.signature(member).parameters.values()
    except ValueError:  # An exception class has none.
        return ""
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(plain))


def inline(text):
    text = re.sub(r":(?:class|func|meth|attr):`~?", "`", text)
    return re.sub(r"``(.+?)``", r"`\1`", text, flags=re.DOTALL)


def unwrapped(text):
    """One line, but for the items of a list within it."""
    return "\n  - ".join(" ".join(item.split()) for item in re.split(r"\n\s*- ", text))


def fields(text):
    """A numpydoc list of names and descriptions as bullets."""
    bullets = []
    for entry in re.split(r"\n(?=\S)", text.strip()):
        head, _, body = entry.partition("\n")
        name, _, kind = head.partition(" : ")
        details = ": ".join(filter(None, [kind and f"({kind})", unwrapped(body)]))
        bullets.append(f"- `{name}` {inline(details)}".rstrip())
    return "\n".join(bullets)


def prose(member):
    """A numpydoc docstring as Markdown."""
    summary, *sections = re.split(r"\n*^(\w[\w ]+)\n-{3,}\n", inspect.getdoc(member) or "", flags=re.MULTILINE)
    parts = [inline(summary)]
    for title, text in zip(sections[::2], sections[1::2], strict=True):
        if title == "Examples":
            parts.append(f"```pycon\n{text.strip()}\n```")
        else:
            parts += [f"{title}:", inline(text.strip()) if title == "Notes" else fields(text)]
    return "\n\n".join(parts)


def own_members(cls):
    """The public methods and properties that nearkin defines, by name."""
    ours = [each for each in cls.__mro__ if each.__module__.startswith("nearkin")]
    names = {name for each in ours for name in vars(each) if not name.startswith(("_", "set_"))}
    members = {name: inspect.getattr_static(cls, name) for name in sorted(names)}
    members = {name: getattr(member, "fn", member) for name, member in members.items()}  # available_if
    return {name: each for name, each in members.items() if inspect.isfunction(each) or isinstance(each, property)}


def describe(name, member, described):
    if not getattr(member, "__module__", "").startswith("nearkin"):
        return f"### {name}\n\nscikit-learn's own `sklearn.neighbors.{name}`."
    call = textwrap.fill(f"{name}{signature(member)}", 116, subsequent_indent="    ")
    parts = [f"### {name}", f"```text\n{call}\n```", prose(member)]
    inherited = {}
    for attribute, each in own_members(member).items() if inspect.isclass(member) else ():
        if (owner := described.setdefault(each, name)) != name:
            inherited.setdefault(owner, []).append(f"`{attribute}`")
        else:
            parts += [f"**`{name}.{attribute}{'' if isinstance(each, property) else signature(each)}`**", prose(each)]
    parts += [f"As in [{owner}](#{owner.lower()}): {', '.join(names)}." for owner, names in inherited.items()]
    return "\n\n".join(filter(None, parts))


def build():
    parts, described = [INTRODUCTION.strip()], {}
    for module in map(importlib.import_module, MODULES):
        names = sorted(module.__all__, key=str.lower)
        parts += [f"## {module.__name__}", " · ".join(f"[{name}](#{name.lower()})" for name in names)]
        parts += [describe(name, getattr(module, name), described) for name in names]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build(), encoding="utf-8")
