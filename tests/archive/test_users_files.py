"""Whatever writes a file keeps all that the user had set up around the old one."""

import errno
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch

import anabranch as ab
from anabranch import files
from anabranch.cli import inputs

# By the name of one file that each writes.
WRITERS = {
    "p.abp": lambda program: program.save("p.abp"),
    "p.onnx": lambda program: program.to_onnx("p.onnx"),
    "q.onnx.data": lambda program: program.to_onnx("q.onnx", external_data=True),
    "weights.bin": lambda program: program.to_c("."),
    "p.html": lambda program: ab.visualize(program).save("p.html"),
    **{
        name: lambda program, name=name: inputs.write(name, program(torch.ones(1)))
        for name in ("y.npy", "y.npz", "y.safetensors")
    },
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    paths = {width: tmp_path_factory.mktemp("saved") / "p.abp" for width in (200, 300, 100)}
    for width, path in paths.items():
        ab.capture(torch.nn.Linear(1, width), torch.ones(1)).save(path)
    return [ab.load(path, backend="torch") for path in paths.values()]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("name", WRITERS)
def test_modes_owners_and_links_stay(name, link, programs):
    WRITERS[name](programs[0])
    real = Path(name).rename("real")
    link(real, name)
    real.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(real, 1234, 4321)
    before = real.stat()
    for program in programs[1:]:
        contents = real.read_bytes()
        WRITERS[name](program)
        after = real.stat()
        assert real.samefile(name) and real.read_bytes() != contents
        assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert not list(Path().glob(".*.tmp"))


@pytest.mark.parametrize("contents", [b"", b"new", b"new and longer"])
def test_a_hard_link_gets_exactly_the_new_contents(contents):
    Path("a").write_bytes(b"old one")
    os.link("a", "b")
    files.write("a", contents)
    assert Path("b").read_bytes() == contents


def test_a_full_disk_leaves_a_hard_link_as_it_was(monkeypatch):
    def copy_a_little(source, target):
        target.write(source.read(1))
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("a").write_bytes(b"old")
    os.link("a", "b")
    monkeypatch.setattr(shutil, "copyfileobj", copy_a_little)
    with pytest.raises(OSError, match="No space"):
        files.write("a", b"new and longer")
    assert Path("a").read_bytes() == b"old" and sorted(os.listdir()) == ["a", "b"]


def test_a_pipe_stays_a_pipe_and_a_dangling_link_gets_its_file():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.write("pipe", b"through")
        assert reader.read() == b"through" and stat.S_ISFIFO(os.stat("pipe").st_mode)
    os.symlink("absent", "link")
    files.write("link", b"new")
    assert Path("absent").read_bytes() == b"new"


def test_a_second_export_to_c_keeps_the_users_files():
    plain, noisy = (ab.capture(f, torch.ones(3)) for f in (lambda x: x + 1, lambda x: x + torch.randn(3)))
    noisy.to_c("out")
    plain.to_c("out")
    mine = [Path("out/src/random.c"), Path("out/example.c"), Path("out/notes.txt")]
    assert not mine[0].exists()
    for path in mine:
        path.write_text("// mine")
    before = {path: path.read_bytes() for path in Path("out").rglob("*.*")}
    with pytest.raises(ab.ExportError, match="random.c: edited, or not part"):
        noisy.to_c("out")
    assert before == {path: path.read_bytes() for path in Path("out").rglob("*.*")}
    ab.capture(lambda x, y: x + y, torch.ones(3), torch.ones(3)).to_c("out")
    assert "MODEL_INPUTS = 2" in Path("out/model.h").read_text()
    assert [path.read_text() for path in mine] == ["// mine"] * 3
