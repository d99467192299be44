"""The wait for a spot notice, against a mock on loopback. `test_on_ray.py` drains real nodes with it."""

import pytest

from raytrain.cluster import spot_notice
from tests.rigs.metadata import metadata_service


def test_it_waits_through_failures_until_the_notice_and_no_longer(caplog):
    with metadata_service([404, 500, 500, None, 404, "notice", 404]) as (url, left):
        assert 0 < spot_notice.wait_for_notice(url, every=0) <= 100
    assert left == [404]
    assert len([record for record in caplog.records if "keep trying" in record.message]) == 2


def test_a_notice_that_cannot_be_read_counts():
    with metadata_service(["{"]) as (url, _):
        assert spot_notice.seconds_left(url) == 120


def test_a_proxy_is_not_asked(monkeypatch):
    with metadata_service(["notice"]) as (proxy, asked), metadata_service([404]) as (url, _):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        assert spot_notice.seconds_left(url) is None and asked == ["notice"]


def test_the_metadata_address_has_no_default(capsys):
    with pytest.raises(SystemExit):
        spot_notice.parse(["--address", "127.0.0.1:6379"])
    assert "required: --metadata" in capsys.readouterr().err
