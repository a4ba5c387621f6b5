"""Decides whether text that is not UTF-8 can be read as Windows-1252 without a warning.

Statistical detectors do not suit this. A table has few words, and on so little text they either
accept Central European text as Western or doubt most Western text.
"""

import re

from ladle.sources.formats.csv.text import Text

# The letters beyond ASCII of languages that are written in Windows-1252, and then those which
# Windows-1250 writes with the same bytes.
_ALPHABETS = (
    *("àâæçéèêëîïôœùûü", "áéíóúñü¿¡", "áàâãçéêíóôõúü", "àèéìòù", "åäöéü", "æøåé", "áðéíóúýþæö"),
    "áâäçéëíîóôöúüßšž",
)
_SIGNS = set("€£¥¢§©®™°±µ²³¼½¾ªº·×÷«»‰…•´\xa0\xad\u2013\u2014\u2018\u2019\u201a\u201c\u201d\u201e")  # noqa: RUF001
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[\xc2\xc3][\x80-\xbf]|[\x81\x8d\x8f\x90\x9d]")
_SIGN_IN_A_WORD = re.compile(rb"[\xa3\xa5\xb3\xbc\xbe][a-z\xe0-\xfe]")


class EncodingGuess:
    """Collects a file's characters beyond ASCII, to judge whether it is really Windows-1252.

    Nearly any bytes decode as Windows-1252, so a wrong guess would raise no error of its own. `add`
    refuses text that is clearly in another script, and `doubt` tells whether to warn.
    """

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._odd = False

    def add(self, text: Text, offset: int, data: bytes) -> None:
        if found := _NOT_WESTERN.search(data):
            raise text.damage(
                offset + found.start(),
                "the text is neither UTF-8 nor Western European. Give its `encoding`, such as "
                "'cp1250' (Central European), 'cp1251' (Cyrillic) or 'cp932' (Japanese).",
            )
        self._seen.update(bytes(set(data.translate(None, bytes(range(128))))).decode("cp1252"))
        self._odd = self._odd or bool(_SIGN_IN_A_WORD.search(data))

    def doubt(self) -> str:
        """Return the characters to warn about, or "" if they all fit one Western language."""
        letters = {character.lower() for character in self._seen - _SIGNS}
        sure = not self._odd and any(letters <= set(alphabet) for alphabet in _ALPHABETS)
        # Turkish writes its own letters with the bytes of the Icelandic ones, but has no accents.
        if letters & set("ðýþ") and not letters & set("áéíóúæ"):
            sure = False
        return "" if sure else "".join(sorted(self._seen))
