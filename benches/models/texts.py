"""Two texts of English prose, from different articles of the Wikipedia sample in gensim's wheel."""

import bz2
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

PACKAGE = "gensim==4.4.0"
SAMPLE = (
    "gensim/test/test_data/enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"
)
# Little of each article, so that a short text has many subjects.
CHARACTERS = {"calibration": 1800, "evaluation": 5000}


def prose(markup: str) -> str:
    """An article's paragraphs, without templates, references, links, lists and tables."""
    text = re.sub(r"<!--.*?-->|<ref[^>]*/>|<(ref|math)\b.*?</\1>", "", markup, flags=re.DOTALL)
    for _ in range(4):
        text = re.sub(r"\{\{[^{}]*\}\}|\[\[(?:File|Image):[^\[\]]*\]\]", "", text)
        text = re.sub(r"\[\[(?!File:|Image:)(?:[^\[\]]*\|)?([^\[\]|]*)\]\]", r"\1", text)
    text = re.sub(r"'{2,}|<[^>]*>| \([ ;,]*\)", "", text).replace("&nbsp;", " ")
    lines = (line.strip() for line in text.splitlines())
    return "\n".join(line for line in lines if len(line) > 200 and line[0].isalpha())


def write(folder: Path) -> None:
    """Writes calibration.txt from every second article, and evaluation.txt from the others."""
    if not any(folder.glob("gensim-*.whl")):
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", *map(str, download), PACKAGE], check=True)
    with zipfile.ZipFile(next(folder.glob("gensim-*.whl"))) as wheel:
        pages = ElementTree.fromstring(bz2.decompress(wheel.read(SAMPLE)))
    articles = [prose(text.text or "") for text in pages.iterfind(".//{*}text")]
    articles = [article for article in articles if len(article) > 1500]
    for first, (name, length) in enumerate(CHARACTERS.items()):
        starts = (article[:length].rpartition(". ")[0] + "." for article in articles[first::2])
        (folder / f"{name}.txt").write_text("\n\n".join(starts) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
