from unittest.mock import Mock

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


@pytest.fixture(params=["links", "no links"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "no links":
        monkeypatch.setattr("os.link", Mock(side_effect=PermissionError(1, "Operation not permitted")))
    return tmp_path


@pytest.mark.parametrize("take", [lambda path: path.write_bytes(b"theirs"), lambda path: path.symlink_to("absent")])
def test_without_overwrite_a_name_that_was_taken_meanwhile_is_left_alone(folder, take):
    file = folder / "file"
    with pytest.raises(FileExistsError) as raised, replacing(file, overwrite=False) as temporary:
        temporary.write_bytes(b"ours")
        take(file)
    assert raised.value.filename == str(file) and list(folder.iterdir()) == [file]
    assert file.is_symlink() or file.read_bytes() == b"theirs"


@pytest.mark.parametrize("overwrite", [True, False])
def test_the_longest_name_can_be_written(folder, overwrite):
    file = folder / ("n" * 255)
    with replacing(file, overwrite=overwrite) as temporary:
        temporary.write_bytes(b"new")
    assert (list(folder.iterdir()), file.read_bytes()) == ([file], b"new")
