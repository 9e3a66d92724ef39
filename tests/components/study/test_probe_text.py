import pytest

from rlscale.components.storage.store import store_at
from support import prepare, small_study

TEXT = "The café opened at nine.\nIt rained all day.\n\nNobody came to see it.\n"


@pytest.mark.parametrize(
    ("old", "new", "encoding"),
    [("\n", "\r\n", "utf-16"), ("\n", " \t\n", "utf-8-sig"), (" ", "\N{NO-BREAK SPACE}", "cp1252")],
)
def test_a_text_is_the_same_probe_however_it_was_saved(tmp_path, old, new, encoding):
    store = store_at(str(tmp_path / "store"))

    def probe(name, content):
        (tmp_path / name).write_bytes(content)
        return prepare(store, small_study(f"probes.text={tmp_path / name}")).arms[0].probes.text

    clean = probe("clean.txt", TEXT.encode())
    assert clean.count == 2
    assert probe("other.txt", TEXT.replace(old, new).encode(encoding)) == clean
