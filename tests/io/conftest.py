import warnings

import pytest

import nearkin


@pytest.fixture
def saved(tmp_path):
    """Save text or bytes as a file. In text, `` / `` separates lines."""

    def save(content, name="a.csv"):
        (tmp_path / name).write_bytes(content.replace(" / ", "\n").encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def read(saved):
    """Read a file, or text as a file. Return its columns, with None for a missing cell, and its notes as one text."""

    def columns_and_notes(content, name="a.csv", **options):
        path = saved(content, name) if isinstance(content, str | bytes) else content
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always")
            frame = nearkin.read_table(path, **options)
        columns = frame.astype(object).where(frame.notna(), None).to_dict("list")
        return columns, " ".join(str(note.message) for note in notes)

    return columns_and_notes


@pytest.fixture
def values(read):
    return lambda *given, **options: read(*given, **options)[0]
