"""`visualize`. The last test needs Chromium."""

import html
import json
import re
import shutil
import subprocess

import pytest
import torch
from torch import nn

import anabranch as ab


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return x + self.second(self.first(x).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        while x.norm() < 9:
            x = self.block(x) * 2
            if x.sum() > 0:
                print("</script><b id='markup'>")
                print("second")
        return x


@pytest.fixture(scope="module")
def picture():
    return ab.visualize(Net(), torch.ones(4))


def data_of(picture):
    return json.loads(re.search(r'id="data">(.*?)</script>', picture.html, re.S)[1])


def boxes(box):
    yield box
    for child in box.get("children", ()):
        yield from boxes(child)


def test_regions_calls_edges_and_links(picture):
    data = data_of(picture)
    found = list(boxes(data["root"]))
    assert {"loop", "if", "frame"} <= {box["kind"] for box in found}
    assert {why for box in found for *_, why in box.get("edges", ())} == {"data", "effect order"}
    place = next(box["place"] for box in found if box["label"] == "tanh")
    assert any(place in link and ".tanh()" in text for file in data["sources"] for _, text, link in file["lines"])
    assert any(link for *_, link in next(text for text in data["generated"] if text["name"] == "C")["lines"])


def test_is_self_contained_and_shows_inline(picture):
    assert not re.search(r"<(script|link|img)[^>]*(src|href)=\"(?!data:)", picture.html)
    assert "<b id='markup'>" not in picture.html
    assert html.unescape(re.search(r'srcdoc="(.*)"', picture._repr_html_(), re.S)[1]) == picture.html


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_draws_in_a_browser(picture, tmp_path):
    picture.save(tmp_path / "graph.html")
    place = next(box["place"] for box in boxes(data_of(picture)["root"]) if box["label"] == "tanh")
    options = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path}"]
    url = f"{(tmp_path / 'graph.html').as_uri()}#{place}"
    page = subprocess.run(["chromium", *options, "--dump-dom", url], capture_output=True, text=True, timeout=120).stdout
    assert 'class="box loop open"' in page and 'class="edge order"' in page
    assert 'class="box node lit"' in page and 'class="line linked lit"' in page
