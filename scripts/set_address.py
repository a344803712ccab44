"""Writes the repository's address into the notebooks' install cells and the launch badges.

Usage: python scripts/set_address.py ADDRESS [--ref main]

ADDRESS is any URL that git can clone. Colab opens only GitHub's; Binder opens any public one.
"""

import argparse
import json
import re
from pathlib import Path
from urllib.parse import quote

ROOT = Path(__file__).parents[1]


def badges(address, ref, notebook):
    path = f"notebooks/{notebook}"
    github = re.fullmatch(r"https://github\.com/([^/]+/[^/]+?)(?:\.git)?", address)
    source = f"gh/{github[1]}" if github else f"git/{quote(address, safe='')}"
    launch = f"https://mybinder.org/v2/{source}/{ref}?labpath={quote(path, safe='')}"
    links = [f"[![Binder](https://mybinder.org/badge_logo.svg)]({launch})"]
    if github:
        colab = "https://colab.research.google.com"
        links.append(
            f"[![Colab]({colab}/assets/colab-badge.svg)]({colab}/github/{github[1]}/blob/{ref}/{path})"
        )
    return " ".join(links)


def rewritten(text, address, ref, notebook):
    text = re.sub(r"(?<=%pip install --quiet ).*", lambda _: f'"git+{address}@{ref}"', text)
    marked = f"<!-- badges -->\n\n{badges(address, ref, notebook)}\n\n<!-- /badges -->"
    return re.sub(r"(?s)<!-- badges -->.*?<!-- /badges -->", lambda _: marked, text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("--ref", default="main", help="the branch or tag")
    arguments = parser.parse_args()
    address = re.sub(
        r"^git@([^:]+):", r"https://\1/", arguments.address.removeprefix("git+")
    ).rstrip("/")
    if not re.fullmatch(r"(https?|file|ssh|git)://[^\s\"'{}]+", address):
        parser.error(f"{address} is not a URL. Give one such as https://HOST/OWNER/shardbook")
    readme = ROOT / "README.md"
    readme.write_text(
        rewritten(readme.read_text("utf-8"), address, arguments.ref, "00_index.ipynb"), "utf-8"
    )
    for path in sorted((ROOT / "notebooks").glob("*.ipynb")):
        notebook = json.loads(path.read_text("utf-8"))
        for cell in notebook["cells"]:
            cell["source"] = rewritten(
                "".join(cell["source"]), address, arguments.ref, path.name
            ).splitlines(keepends=True)
        path.write_text(json.dumps(notebook, indent=1, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    main()
