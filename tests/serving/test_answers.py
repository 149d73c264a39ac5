import io
import json
import shutil
import struct
import zlib

import pytest
import toy_encoders as toy
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from drod.serving.app import MAX_BODY_BYTES

TOKEN = "a-secret-of-some-length"


def png(pixels):
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


CAT = png(toy.photos(["cat"], 1, noise=20)[0][0])


def huge_png():
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + CAT[24:29]
    return CAT[:12] + header + struct.pack(">I", zlib.crc32(header)) + CAT[33:]


def test_a_reply_has_the_fields_of_the_command(serve, exported, tmp_path, command):
    (tmp_path / "cat.png").write_bytes(CAT)
    (printed,) = json.loads(command("predict", exported, tmp_path / "cat.png", "--json")[1])
    assert serve().post("/predict", content=CAT).json() == printed | {"path": None}
    assert (printed["label"], printed["sure"]) == ("cat", True)


def test_metrics_count_answers_by_class_and_certainty(serve, strangers):
    client = serve()
    *_, stranger, _ = [
        client.post("/predict", content=body).json() for body in (CAT, CAT, png(strangers[0]), b"text")
    ]
    counts = {
        tuple(sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
        if sample.name.endswith("_total")
    }
    assert len(counts) == 6 * 3 + 1
    assert {key: count for key, count in counts.items() if count} == {
        ("cat", "sure"): 2,
        (stranger["label"], "unknown"): 1,
        ("415",): 1,
    }


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (lambda: b"", 415),
        (lambda: CAT[:60], 415),
        (huge_png, 413),
        (lambda: bytes(MAX_BODY_BYTES + 1), 413),
        (lambda: iter([bytes(MAX_BODY_BYTES), b"more"]), 413),
    ],
)
def test_a_bad_body_is_refused(serve, body, status):
    assert serve().post("/predict", content=body()).status_code == status


def test_it_describes_itself(serve):
    description = serve().get("/openapi.json").json()
    assert description["paths"].keys() == {"/predict", "/healthz", "/metrics"}
    assert {"label", "sure", "unknown"} <= description["components"]["schemas"]["Prediction"][
        "properties"
    ].keys()


def test_it_waits_for_a_first_model(serve, exported, tmp_path):
    client = serve(tmp_path)
    assert [client.get("/healthz").status_code, client.post("/predict", content=CAT).status_code] == [
        503,
        503,
    ]
    shutil.copy(exported, tmp_path)
    assert client.get("/healthz").json() == {"status": "ok", "version": 0}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://127.0.0.1:8000", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:9000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, 403),
        ({"Host": "rebound.example:8000", "Origin": "http://rebound.example:8000"}, 403),
    ],
)
def test_only_its_own_pages_and_programs_may_use_it(serve, headers, status):
    assert serve().post("/predict", content=CAT, headers=headers).status_code == status


def test_a_token_comes_in_a_header_or_once_in_a_link(serve, tmp_path):
    client = serve(token=TOKEN, photos=tmp_path)
    paths = ("/", "/metrics", "/labelling/progress", "/?token=wrong", "/healthz")
    assert [client.get(path).status_code for path in paths] == [401, 401, 401, 401, 200]
    assert client.post("/predict", content=CAT, headers={"Authorization": f"Bearer {TOKEN}"}).is_success
    assert client.get(f"/?token={TOKEN}").url.query == b""
    assert client.get("/labelling/progress").is_success


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--token", "short"], "16 to 200"),
        (["--keep-unsure", "5"], "needs --photos"),
        (["--photos", "absent"], "not a folder"),
    ],
)
def test_bad_options_stop_it_before_it_listens(exported, command, options, cause):
    status, _, errors = command("serve", exported, *options)
    assert (status, cause in errors) == (2, True)


def test_unsure_frames_are_kept_once_each_up_to_the_cap(serve, strangers, tmp_path):
    frames = [png(image) for image in strangers]
    client = serve(photos=tmp_path, keep_unsure=2)
    for body in (CAT, frames[0], *frames):
        client.post("/predict", content=body)
    assert {path.read_bytes() for path in tmp_path.glob("unsorted/frame-*.png")} == set(frames[:2])
