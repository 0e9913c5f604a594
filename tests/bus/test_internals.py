"""nats-py's private attributes change without notice, so they are used in one package, and for one minor version."""

import re
import tomllib
from pathlib import Path

import pytest
from nats.aio.client import Client
from nats.aio.msg import Msg

import turnstream
from turnstream.bus.pulls import Delivery

SOURCE = Path(turnstream.__file__).parent


def test_only_the_bus_uses_the_private_attributes_of_nats_py():
    private = re.compile(r"(\b|_)(nc|subscription|micro)\._[a-z]|(request|message)\._(msg|client|ackd|sid)\b")
    users = {path.relative_to(SOURCE).parts[0] for path in SOURCE.rglob("*.py") if private.search(path.read_text())}
    assert users == {"bus"}


def test_the_version_of_nats_py_is_bounded():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    [requirement] = [one for one in project["dependencies"] if one.startswith("nats-py")]
    assert ",<" in requirement


@pytest.mark.parametrize("form", ["S.c.2.30.4.1700.5", "hub.HASH.S.c.2.30.4.1700.5", "_.HASH.S.c.2.30.4.1700.5.token"])
def test_each_form_of_an_acknowledgements_subject_is_read(form):
    assert Delivery.of(Msg(Client(), reply=f"$JS.ACK.{form}")) == Delivery(2, 30, 4, 5)
