"""Adds files from outside docs/ to the site, so that one link works both there and in the repository."""

import pathlib

from mkdocs.structure.files import File

ROOT = pathlib.Path(__file__).parent.parent
OUTSIDE = "CHANGELOG.md", "CONTRIBUTING.md", "notebooks/*.ipynb"


def on_files(files, config):
    for path in (path for pattern in OUTSIDE for path in sorted(ROOT.glob(pattern))):
        files.append(
            File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path))
        )
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](../", "](").replace("](docs/", "](")
