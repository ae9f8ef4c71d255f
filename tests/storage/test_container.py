import hashlib
import io
import json
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import nearkin
from nearkin.storage import container


@pytest.fixture
def path(tmp_path):
    nearkin.save(nearkin.LeastSquaresRegressor().fit([[0], [1], [2]], [1, 3, 5]), tmp_path / "line.nearkin")
    return tmp_path / "line.nearkin"


def rewrite(path, name, change, compression=zipfile.ZIP_STORED):
    """Change one member and sign the file again, by the rule on the format's page."""
    with zipfile.ZipFile(path) as archive:
        members = {each: archive.read(each) for each in archive.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(path, "w", compression) as archive:
        for each, content in members.items():
            archive.writestr(each, content)
        archive.comment = b"sha256:" + bytes(64)
    body = path.read_bytes()[:-64]
    path.write_bytes(body + hashlib.sha256(body).hexdigest().encode())


def npy_header(shape, dtype="<f8"):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()


def test_numpy_opens_the_file_without_pickle(path):
    with np.load(path, allow_pickle=False) as members:
        assert json.loads(members["header.json"])["version"] == 3
        assert json.loads(members["model.json"])["model"]["class"] == "LeastSquaresRegressor"
        assert all(members[name].dtype.str[0] in "<|" for name in members.files[2:])


def test_a_file_signed_by_the_documented_rule_opens(path):
    rewrite(path, "model.json", lambda text: text + b"\n")
    assert nearkin.load(path).predict([[10]]) == pytest.approx(21)


def test_any_changed_byte_and_any_cut_is_refused(path):
    whole = path.read_bytes()
    for place in range(0, len(whole), 11):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(nearkin.ModelFileError, match=r"line.nearkin"):
                nearkin.load(path)


def test_foreign_files_are_refused(path):
    arrays = io.BytesIO()
    np.savez(arrays, a=np.arange(3))
    for content in (b"", b"x,y\n1,2\n", pickle.dumps({"a": 1}), arrays.getvalue()):
        path.write_bytes(content)
        with pytest.raises(nearkin.ModelFileError, match="not a nearkin model file"):
            nearkin.load(path)


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("header.json", lambda text: text.replace(b'"version": 3', b'"version": 4'), "version 4.*Upgrade"),
        ("0.npy", lambda _: npy_header((10**12,)) + bytes(8), "declares the shape"),
        ("0.npy", lambda _: npy_header((10**12, 0)), "declares the shape"),
        ("0.npy", lambda _: npy_header((1,), "|O") + pickle.dumps([1]), "type object"),
        ("1.npy", lambda _: npy_header((3,)) + bytes(24), "does not hold a model"),
        ("model.json", lambda text: text.replace(b"LeastSquaresRegressor", b"this"), "'this' is not one of its"),
        ("model.json", lambda text: text.replace(b"LeastSquaresRegressor", b"load"), "'load' is not one of its"),
        ("model.json", lambda text: text.replace(b'{"array": 1}', b'{"array": 0}'), "used twice"),
        ("model.json", lambda text: text.replace(b'{"array": 1}', b'{"import": "this"}'), "unknown kind"),
        ("model.json", lambda _: b"[" * 100_000, "damaged"),
    ],
)
def test_a_well_signed_file_is_still_checked(path, member, change, message):
    rewrite(path, member, change)
    with pytest.raises(nearkin.ModelFileError, match=message):
        nearkin.load(path)
    assert "this" not in sys.modules


def test_compressed_members_are_never_unpacked(path):
    rewrite(path, "0.npy", lambda _: npy_header((10**6,)) + bytes(8 * 10**6), zipfile.ZIP_DEFLATED)
    with pytest.raises(nearkin.ModelFileError, match="compressed"):
        nearkin.load(path)


def test_arrays_are_stored_in_one_byte_order(tmp_path):
    container.write_container(tmp_path / "a", None, [np.arange(6, dtype=">i4").reshape(2, 3).T])
    with np.load(tmp_path / "a") as members:
        assert members["0"].dtype.str == "<i4"
    assert container.read_container(tmp_path / "a")[1][0].tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file size")
@pytest.mark.parametrize("on_limit", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "kill"])
def test_a_write_that_is_cut_off_leaves_the_old_file(path, on_limit):
    before = path.read_bytes()
    script = (
        "import resource, signal, sys, numpy\n"
        "from nearkin.storage.container import write_container\n"
        f"signal.signal(signal.SIGXFSZ, signal.{on_limit})\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\n"
        "write_container(sys.argv[1], None, [numpy.zeros(100_000)])"
    )
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert path.read_bytes() == before
    if on_limit == "SIG_IGN":
        assert "File too large" in result.stderr
        assert os.listdir(path.parent) == [path.name]
    else:
        assert result.returncode < 0


@pytest.mark.skipif(os.name != "posix", reason="needs links and permission bits")
def test_saving_again_follows_links_and_keeps_permissions(path):
    path.chmod(0o600)
    link = path.with_name("link.nearkin")
    link.symlink_to(path)
    nearkin.save(nearkin.LeastSquaresRegressor().fit([[0], [1]], [0, 1]), link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert nearkin.load(path).predict([[10]]) == pytest.approx(10)
