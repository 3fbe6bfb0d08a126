import ssl
import subprocess

import pytest

import flu_django as flu
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "localhost.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=localhost"
    files = ["-keyout", path, "-out", path, "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    return str(path)


@pytest.fixture
def tls_url(rabbit, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    proxy = Proxy(rabbit.url, context)
    yield proxy.url.replace("amqp://", "amqps://")
    proxy.close()


def test_trusted_certificate_for_the_right_name(rabbit, configure, tls_url, certificate):
    options = {"ssl": {"ca_certs": certificate}}
    configure(BROKER_URL=tls_url.replace("127.0.0.1", "localhost"), BROKER_OPTIONS=options)
    for name in ("first", "second"):
        flu.publish(name, {})
    assert rabbit.names(2) == ["first", "second"]
    assert options == {"ssl": {"ca_certs": certificate}}


def test_certificate_for_another_name_is_refused(rabbit, configure, tls_url, certificate, caplog):
    configure(BROKER_URL=tls_url, BROKER_OPTIONS={"ssl": {"ca_certs": certificate}})
    flu.publish("secret", {})
    wait_until(lambda: "mismatch" in caplog.text)
    assert rabbit.take() == []


def test_untrusted_certificate_is_refused(rabbit, configure, tls_url, caplog):
    configure(BROKER_URL=tls_url.replace("127.0.0.1", "localhost"))
    flu.publish("secret", {})
    wait_until(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
    assert rabbit.take() == []


def test_verification_can_be_turned_off(rabbit, configure, tls_url):
    configure(BROKER_URL=tls_url, BROKER_OPTIONS={"ssl": {"cert_reqs": ssl.CERT_NONE}})
    flu.publish("unverified", {})
    assert rabbit.names(1) == ["unverified"]
