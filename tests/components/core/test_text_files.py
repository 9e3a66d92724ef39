import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlscale.components.core.errors import UserError
from rlscale.components.core.text_files import read_text

ENGLISH = "question,answer\n" + "What is two and two?,4\n" * 2000


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "p.csv"

    def read(content):
        path.write_bytes(content)
        return read_text(path, 10**6)

    return read


@given(st.text('aé ,1π√😀\n"二д\x01\u00d7²Ã©', min_size=1), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_unicode_is_read_as_it_was_written_however_odd_it_looks(read, text, encoding):
    assert read(f"x{text}".encode(encoding)) == f"x{text}"


@pytest.mark.parametrize(
    "text", ["Où est créée l'école ?;à côté", "Größe;fünf", "É a população?;não", "Það er þýðing", "5 € “x” … ½ ÷ °"]
)
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_western_text_needs_no_mark(read, text, encoding):
    assert read(f"{text}\r\n".encode(encoding)) == f"{text}\n"


@pytest.mark.parametrize("before", ["", ENGLISH], ids=["alone", "after English"])
@pytest.mark.parametrize(
    "content",
    [
        "Какой день идёт после четверга?;пятница".encode("cp1251"),
        "Is five even?;нет".encode("cp1251"),
        "Πόσο κάνει δύο και δύο;".encode("cp1253"),
        "二加二等于几,四".encode("gbk"),
        "二たす二はいくつですか,四".encode("shift_jis"),
        "Où est le café ?".encode() + b"\xe9",
    ],
)
def test_another_code_page_is_refused_wherever_it_begins(read, before, content):
    with pytest.raises(UserError, match=r"encoding\. Save it as UTF-8"):
        read(before.encode() + content + b"\n")


def test_a_stray_nul_is_named_by_its_line(read):
    with pytest.raises(UserError, match="line 2: a NUL byte"):
        read(b"question,answer\na\0b,1\nc,2\n")
