"""Builds HTML and SVG as a tree, so that names from a model are always escaped."""

from xml.etree.ElementTree import Element

from torchloom.tools.messages import printable


def tag(name: str, *children: Element | str, **attributes: object) -> Element:
    """`name` is a tag and its classes, as in `td.time`. In attributes, `_` stands for `-`."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    element = Element(name, {k.replace("_", "-"): _text(v) for k, v in attributes.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + _text(child)
        else:
            element.text = (element.text or "") + _text(child)
    return element


def _text(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value))
