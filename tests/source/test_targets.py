"""Loading the files that name specs."""

from opcheck.source.targets import import_file


def test_a_saved_spec_file_finds_a_suite_where_it_is_now(tmp_path):
    (path := tmp_path / "saved.py").write_text("from opcheck.subclass.calls import __name__ as name\n")
    assert import_file(path).name == "opcheck.suites.subclass.calls"
