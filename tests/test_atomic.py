"""A file or a folder that is replaced keeps who may read it."""

import os
import stat

import pytest

from nearkin._atomic import replacing, replacing_folder

pytestmark = pytest.mark.skipif(not hasattr(os, "chown"), reason="It needs POSIX owners.")
as_root = pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="Only root can give files away.")


def access(path):
    found = path.stat()
    return found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)


@pytest.mark.parametrize("owner", [-1, pytest.param(4321, marks=as_root)])
@pytest.mark.parametrize(("replace", "mode"), [(replacing, 0o640), (replacing_folder, 0o700)])
def test_the_draft_and_the_result_have_the_old_access(tmp_path, replace, mode, owner):
    path = tmp_path / "old"
    path.touch() if replace is replacing else path.mkdir()
    path.chmod(mode)
    os.chown(path, owner, owner)
    os.utime(path, (0, 0))
    before = access(path)
    with replace(path) as draft:
        assert access(draft) == before
    assert access(path) == before
    assert path.stat().st_mtime > 0 and os.listdir(tmp_path) == ["old"]


@as_root
def test_a_group_that_cannot_be_kept_passes_no_rights_to_ours(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    path = tmp_path / "old"
    path.touch(0o640)
    os.chown(path, -1, 4321)
    monkeypatch.setattr(os, "chown", refuse)
    with replacing(path):
        pass
    assert access(path)[1:] == (os.getegid(), 0o600)
