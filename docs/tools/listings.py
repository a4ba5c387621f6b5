"""A MkDocs hook that gives the site a page for each file outside docs/ that the manual links to.

In the repository, a link to `../../examples/pretrain.py` opens that file. The site has no such
file, so the link leads to a listing of it instead.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
LINK = re.compile(r"(?<=\]\()\.\./[^)#]+(?=\))")


def _outside(page, link):
    """Return a link's path in the repository, or None unless it is a file outside docs/."""
    path = posixpath.normpath(posixpath.join("docs", posixpath.dirname(page), link))
    return path if not path.startswith(("docs/", "..")) and (ROOT / path).is_file() else None


def on_files(files, config):
    paths = {
        _outside(page.src_uri, link)
        for page in files.documentation_pages()
        for link in LINK.findall(page.content_string)
    }
    for path in sorted(paths - {None}):
        code = (ROOT / path).read_text(encoding="utf-8")
        listing = f"# `{path}`\n\n````{Path(path).suffix[1:]}\n{code}````\n"
        front = "---\nsearch:\n  exclude: true\n---\n"
        files.append(File.generated(config, f"listings/{path}.md", content=front + listing))
    return files


def on_page_markdown(markdown, page, config, files):
    here = page.file.src_uri

    def redirect(link):
        path = _outside(here, link[0])
        return "../" * here.count("/") + f"listings/{path}.md" if path else link[0]

    return LINK.sub(redirect, markdown)
