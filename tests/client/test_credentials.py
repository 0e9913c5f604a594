import base64
import binascii
import json
import os
import shutil
import subprocess

import nkeys
import pytest

import turnstream
from tests.support.nats import NatsServer
from turnstream import CommandError, NatsOptions


def key_pair(prefix):
    seed = bytes([nkeys.PREFIX_BYTE_SEED | prefix >> 5, (prefix & 31) << 3]) + os.urandom(32)
    checksum = binascii.crc_hqx(seed, 0).to_bytes(2, "little")
    return nkeys.from_seed(base64.b32encode(seed + checksum).rstrip(b"="))


def jwt(issuer, subject, **claims):
    def part(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "nats": claims | {"version": 2}}
    signed = b".".join(part(json.dumps(fields).encode()) for fields in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
    return (signed + b"." + part(issuer.sign(signed))).decode()


async def test_a_credentials_file_saved_on_windows_is_accepted(tmp_path):
    operator, account, user = map(
        key_pair, (nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER)
    )
    system, unlimited = key_pair(nkeys.PREFIX_BYTE_ACCOUNT), {"subs": -1, "payload": -1, "data": -1}
    accounts = {
        keys.public_key.decode(): jwt(operator, keys, type="account", limits=unlimited | {"conn": -1})
        for keys in (account, system)
    }
    config = f"""operator: "{jwt(operator, operator, type="operator")}"
        system_account: {system.public_key.decode()}
        resolver: MEMORY
        resolver_preload: {json.dumps(accounts)}"""
    lines = [
        *["-----BEGIN NATS USER JWT-----", jwt(account, user, type="user", **unlimited), "-----END NATS USER JWT-----"],
        *["-----BEGIN USER NKEY SEED-----", user.seed.decode(), "-----END USER NKEY SEED-----", ""],
    ]
    (tmp_path / "user.creds").write_bytes("\r\n".join(lines).encode("utf-8-sig"))

    with NatsServer(tmp_path, config) as server:
        async with turnstream.connect(server.url, options=NatsOptions(credentials=tmp_path / "user.creds")) as client:
            assert client.nc.is_connected
        with pytest.raises(CommandError, match="refused the credentials"):
            await turnstream.connect(server.url)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
async def test_tls_checks_the_server_and_shows_it_the_clients_certificate(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    subprocess.run(
        ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key],
        check=True,
        capture_output=True,
    )

    with NatsServer(
        tmp_path, f'tls {{cert_file: "{cert}", key_file: "{key}", ca_file: "{cert}", verify: true}}'
    ) as server:
        async with turnstream.connect(server.url, options=NatsOptions(ca=cert, cert=cert, key=key)) as client:
            assert client.nc.is_connected
        with pytest.raises(CommandError, match="certificate verify failed"):
            await turnstream.connect(server.url)
        with pytest.raises(CommandError, match="Cannot connect"):
            await turnstream.connect(server.url, options=NatsOptions(ca=cert))
