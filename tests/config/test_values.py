import pytest

from stickylb.settings import values


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        *[("250ms", 0.25), ("2s", 2), ("30m", 1800), ("1h", 3600), ("1d", 86400), ("1.5s", 1.5)],
        *[("1h30m", 5400), ("1H 30 M", 5400), ("1m500ms", 60.5), ("90", 90), (0.5, 0.5), (0, 0)],
    ],
)
def test_duration(written, seconds):
    assert values.duration(written) == seconds


@pytest.mark.parametrize(
    "written", ["", "s", "1h30", "-1", "-1s", "1,5s", "1w", "nan", "1e999", True, float("inf")]
)
def test_a_bad_duration_names_the_mend(written):
    with pytest.raises(ValueError, match="write 250ms, 2s"):
        values.duration(written)


@pytest.mark.parametrize(
    ("written", "size"),
    [("64KiB", 65536), ("10MB", 10**7), ("1.5 gib", 3 << 29), ("12B", 12), ("4096", 4096)],
)
def test_size(written, size):
    assert values.size(written) == size


@pytest.mark.parametrize("written", ["64k", "1.5", "KiB", "1e999", "true", "9" * 308 + "TB"])
def test_a_bad_size_names_the_mend(written):
    with pytest.raises(ValueError, match="write 64KiB"):
        values.size(written)


@pytest.mark.parametrize("name", ["Web 1", "<b>&'\"", "büro", "x" * 253])
def test_a_name_is_kept_as_it_is(name):
    assert values.name(name) == name


@pytest.mark.parametrize("name", ["", " a", "a ", "a\nb", "a\u202eb", "\udc80", "x" * 254])
def test_a_bad_name(name):
    with pytest.raises(ValueError, match="a name is"):
        values.name(name)


@pytest.mark.parametrize("text", ["0s", "250ms", "1500ms", "2s", "60s", "75s", "30m", "1h", "30d"])
def test_a_duration_is_written_as_a_file_would_have_it(text):
    assert values.write_duration(values.duration(text)) == text


@pytest.mark.parametrize("text", ["1000B", "64KiB", "1536KiB", "1GiB"])
def test_a_size_is_written_as_a_file_would_have_it(text):
    assert values.write_size(values.size(text)) == text
