import pytest

from kinetrope._files import replacing, write_atomically


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.write_bytes(b"old")
    file.chmod(0o640)
    link.symlink_to(file)
    write_atomically(link, b"new")
    assert (file.read_bytes(), file.stat().st_mode & 0o777, link.is_symlink()) == (b"new", 0o640, True)


def test_an_interrupted_write_leaves_the_old_file_alone(tmp_path):
    file = tmp_path / "file"
    file.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(file) as temporary:
        temporary.write_bytes(b"ne")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), file.read_bytes()) == ([file], b"old")


def test_an_error_names_the_file_that_was_asked_for(tmp_path):
    with pytest.raises(FileNotFoundError) as raised:
        write_atomically(tmp_path / "absent" / "file", b"")
    assert raised.value.filename == str(tmp_path / "absent" / "file")
