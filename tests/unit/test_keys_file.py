import pytest

from draftlane.errors import UsageError
from draftlane.frontend.http.keys_file import read_keys_file
from draftlane.frontend.teams.team import Team

CLEAN = "search: sesame-1\nads: sesame-2\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "keys"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_keys_file(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        '# Teams\n---\nsearch:\t"sesame-1 "  # Rotated in May\n\nads :\n  - sesame-2',
        '{\n\t"search": "sesame-1",\n\t"ads": ["sesame-2"],\n}',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == {"sesame-1": Team("search"), "sesame-2": Team("ads")}


@pytest.mark.parametrize(
    "content",
    [
        "batch: {keys: [sk-1], priority: 10, share: 0.5, max_requests: 32, tokens_per_minute: 500000,"
        " models: [m], lanes: [bulk], record: false}",
        "batch:\n  keys: sk-1\n  priority: '10'\n  share: .5\n  max-requests: 32\n"
        "  tokens_per_minute: 500_000\n  models: m\n  lanes:\n    - bulk\n  record: No\n",
    ],
)
def test_the_long_form(read, content):
    assert read(content) == {"sk-1": Team("batch", 10, 0.5, 32, 500_000, ("m",), ("bulk",), record=False)}


def test_names_and_keys_stay_text(read):
    names = read('no: 007\n1.10: [1e3, true]\nCafe\u0301  "R&D": a:b#c\n')
    assert {key: team.name for key, team in names.items()} == {
        "007": "no",
        "1e3": "1.10",
        "true": "1.10",
        "a:b#c": 'Caf\u00e9 "R&D"',
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no keys"),
        ("# sesame\n{}", "has no keys"),
        ("search=sesame\nads=sesame2", "line 1: this does not map names to keys"),
        ("search:sesame", "line 1: this does not map"),
        ("- sesame", "line 1: this does not map"),
        ("keys:\n  search: sesame", "line 2: this is no setting"),
        (CLEAN + "search: sesame-3", "line 3: an earlier line has this name"),
        (CLEAN + "web: sesame-1", "line 3: an earlier name has the same key"),
        (CLEAN + "web: #sesame", "line 3: the key is missing"),
        (CLEAN + "web: null", "line 3: the key is missing"),
        (CLEAN + "web: []", "line 3: the key is missing"),
        (CLEAN + "web: ${sesame}", "line 3: variables are not expanded"),
        (CLEAN + "web: sesame-3, sesame-4", "line 3: a key must be one word"),
        (CLEAN + "web: \u201csesame\u201d", "line 3: a key must be one word"),
        (CLEAN + 'web: "sesame', "line 3: this is not one YAML document"),
        (CLEAN + "web: *sesame", "line 3: this is not one YAML document"),
        (CLEAN + "web: sesame: x", "line 3: this is not one YAML document"),
        (CLEAN + "web sesame\n", "line 3: this is not one YAML document"),
        (CLEAN + '"": sesame', "line 3: a name must be"),
        (CLEAN + '"a\\e[2J": sesame', "line 3: a name must be"),
        (CLEAN + "web: [{sesame: 1}]", "line 3: a key was expected"),
        ("web: {priority: 1}", "line 1: this name has no `keys`"),
        ("web: {keys: [sesame], sesame-2}", "line 1: this is no setting"),
        ("web: {keys: [sesame], share: 1, share: 2}", "`share` is given twice"),
        *(
            (f"web:\n  keys: sesame\n  {setting}: {value}", f"line 3: `{setting}` must be")
            for setting, values in {
                "priority": ("high", "1.5", "[1]", ""),
                "share": ("0", "-1", "nan", "inf", "50%", "0,5"),
                "max_requests": ("0", "many"),
                "tokens_per_minute": ("500,000", "500k"),
                "models": ("[]", "a, b", "[[a]]", "null", "{a: b}"),
                "record": ("maybe", "[no]"),
            }.items()
            for value in values
        ),
        ("caf\u00e9: sesame".encode("latin-1"), "not UTF-8"),
    ],
)
def test_an_error_names_the_line_and_never_a_key(read, content, message):
    with pytest.raises(UsageError, match=message) as error:
        read(content)
    assert "sesame" not in str(error.value)
    assert error.value.__context__ is None
