"""The user's own samples: files, datasets and URLs."""

import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import pytest
import soundfile
from PIL import Image

from shardparity import UsageError
from shardparity.config.samples import Samples
from shardparity.inputs import samples
from shardparity.inputs.image import draw_images

LINES = b"first line\nsecond line\n"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 123\n"
HANG_UP, SILENCE = "hang up", "silence"


def given(**sources):
    return Samples.parse(sources, "samples")


def tone(rate, channels=1, kind="WAV"):
    wave = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    file = io.BytesIO()
    soundfile.write(file, np.stack([wave] * channels, axis=1), rate, format=kind)
    return file.getvalue()


def assert_is_the_tone(clip):
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000)
    np.testing.assert_allclose(clip[200:-200], expected[200:-200], atol=2e-3)


@pytest.fixture
def server(folder):
    """Answers each request with the next of `server.answers`: a status, a body, HANG_UP or SILENCE."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = self.server.answers.pop(0)
            self.server.asked.release()
            if answer == SILENCE:
                # Until the client gives up.
                self.rfile.read()
            elif answer != HANG_UP:
                self.send_response(answer if isinstance(answer, int) else 200)
                self.end_headers()
                self.wfile.write(answer if isinstance(answer, bytes) else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.asked = threading.Semaphore(0)
        running.url = f"http://127.0.0.1:{running.server_port}/lines.txt"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_has_one_sample_a_line(folder, encoding):
    (folder / "a.txt").write_bytes(" café \r\n\r\ntwo\r\n".encode(encoding))
    assert samples.texts(given(text="a.txt"), 3) == ["café", "two", "café"]


@pytest.mark.parametrize(("rate", "channels", "kind"), [(16_000, 1, "WAV"), (44_100, 2, "FLAC"), (8_000, 1, "WAV")])
def test_audio_becomes_mono_at_the_models_rate(folder, rate, channels, kind):
    (folder / "a").write_bytes(tone(rate, channels, kind))
    assert_is_the_tone(samples.clips(given(audio="a"), 1, 16_000, 0)[0])


def test_a_rotated_photograph_is_turned_upright(folder):
    (picture,), exif = draw_images(1, 0), Image.Exif()
    exif[0x0112] = 6
    picture.rotate(90, expand=True).save(folder / "a.png", exif=exif)
    assert samples.images(given(image="a.png"), 1, 0)[0].tobytes() == picture.tobytes()


@pytest.mark.parametrize("mode", ["L", "P", "CMYK", "RGBA", "I;16"])
def test_any_image_mode_becomes_rgb(folder, mode):
    grey = Image.new("I;16", (4, 4), 102 * 257) if mode == "I;16" else Image.new("L", (4, 4), 102).convert(mode)
    grey.save(folder / "a.tiff")
    assert samples.images(given(image="a.tiff"), 1, 0)[0].getpixel((0, 0)) == (102, 102, 102)


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda: samples.images(given(image="junk"), 1, 0), "not a usable image"),
        (lambda: samples.clips(given(audio="junk"), 1, 16_000, 0), "not audio"),
        (lambda: samples.texts(given(text="junk"), 1), "not valid UTF-8"),
        (lambda: samples.texts(given(text="empty"), 1), "holds no text"),
    ],
)
def test_a_wrong_file_is_named(folder, read, message):
    (folder / "junk").write_bytes(b"\xff\xd8 not this")
    (folder / "empty").write_bytes(b"\n")
    with pytest.raises(UsageError, match=message):
        read()


def test_a_dataset_file(folder):
    (folder / "rows.jsonl").write_text('{"id": 1, "sentence": "one"}\n{"id": 2, "sentence": "two"}\n')
    assert samples.texts(given(text={"dataset": "rows.jsonl", "column": "sentence"}), 2) == ["one", "two"]
    assert samples.texts(given(text={"dataset": "rows.jsonl"}), 2) == ["one", "two"]
    with pytest.raises(UsageError, match="did you mean 'sentence'"):
        samples.texts(given(text={"dataset": "rows.jsonl", "column": "sentense"}), 2)
    with pytest.raises(UsageError, match="no split 'test'"):
        samples.texts(given(text={"dataset": "rows.jsonl", "split": "test"}), 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", 'text,note\n"Café, noir",a\nNA,b\n'),
        ("rows.csv", "note;TEXT \r\na;Café, noir\r\nb;NA\r\n"),
        ("rows.csv", "note\tText\na\tCafé, noir\nb\tNA\n"),
        ("rows.csv", 'note, text\na, "Café, noir"\nb, NA\n'),
        ("rows.csv", 'text,label\n"Café, noir",a,\nNA,b,\n'),
        ("rows.csv", '\nid,prompt\n1,"Café, noir"\n,\n2,NA\n'),
        ("rows.csv", "id;text;score (a, b)\r\n1;Café, noir;2\r\n2;NA;3\r\n"),
        ("rows.csv", ',prompt\n0,"Café, noir"\n1,NA\n'),
        ("rows.csv", ',,\n,id,prompt\n,1,"Café, noir"\n,2,NA\n'),
        pytest.param("rows.csv", f'text{",n" * 12}\n"Café, noir"{("," + "x" * 10**5) * 12}\nNA\n', id="a long line"),
        pytest.param("rows.csv", f'text,page\n"Café, noir",{"x" * 2**21}\nNA,y\n', id="a long field"),
        ("rows.csv", 'text;"score (a, b, c)"\nCafé, noir;1\nNA\n'),
        ("rows.csv", "id|text\n1|Café, noir\n2|NA\n"),
        ("rows.csv", 'My prompt\n"Café, noir"\nNA\n'),
        ("rows.csv", 'Id,Prompt\n1,"Café, noir"\n2,NA\n'),
        ("rows.TSV", "text\nCafé, noir\nNA\n"),
        ("rows [1].csv", 'text\n"Café, noir"\nNA\n'),
        ("rows [1].txt", "Café, noir\nNA\n"),
        ("rows [1].jsonl", '{"text": "Café, noir"}\n{"text": "NA"}\n'),
        ("rows.jsonl", '{"text": "Café, noir"}\r\n{"text": "NA"}\r\n'),
        ("rows.txt", "Café, noir\r\nNA\r\n"),
    ],
)
def test_a_dataset_file_as_people_save_it(folder, name, content, encoding):
    (folder / name).write_bytes(content.encode(encoding))
    assert samples.texts(given(text={"dataset": name}), 2) == ["Café, noir", "NA"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.csv", b"\ntext\nplain\nHello, world\n", "line 4: it has more fields than the header; put a text"),
        ("rows.csv", b'text\n"never closed\nnext\n', "line 3: unexpected end of data"),
        ("rows.csv", b"text\n", "is empty"),
        ("rows.csv", b"sep=;\ntext\nplain\n", "line 1: 'sep=;' seems to be a title"),
        ("rows.csv", b"My texts\n\ntext\nplain\n", "title, since line 3 names the column 'text'"),
        ("rows.csv", b"My texts\nid,text\n1,plain\n", "title, since line 2 names the column 'text'"),
        ("rows.csv", b"My texts,\nprompt,id\nplain,1\n", "title, since it names fewer columns"),
        ("rows.csv", b"My texts\nid;prompt\n1;plain\n", "title, since it names fewer columns"),
        ("rows.csv", b"Texts, May\nid;prompt\n1;plain\n", "title, since it names fewer columns"),
        ("rows.csv", b"My texts\nprompt\nWhy is the sky blue?\n", "title, since line 2 looks like a header"),
        ("rows.csv", b"Texts, May\n\nUser prompt\nWhy is the sky blue?\n", "title, since line 3 looks like a header"),
        ("rows.csv", b"Texts, May\nid,prompt\n1,plain\n", "title, since line 2 looks like a header"),
        ("rows.csv", b"id,kind,prompt\n1,text,why\n", "if this is the header, set column"),
        ("rows.tsv", b'id\ttext\n1\t"So\n2\tnext\n3\tsize 5"\n', "a quote that was left open"),
        ("rows.csv", POINTER, "Git LFS pointer"),
        ("rows.txt", POINTER, "Git LFS pointer"),
        ("rows.csv", b"question,answer\nwhy,so\n", "no column 'text'"),
        ("rows.csv", "text\nCafé noir\n".encode("cp1252"), "save the file as UTF-8"),
        ("rows.txt", "Café noir\n".encode("cp1252"), "save the file as UTF-8"),
    ],
)
def test_a_dataset_file_that_has_no_one_reading_is_refused(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        samples.texts(given(text={"dataset": name}), 2)


@pytest.mark.parametrize("layout", ["saved", "repository"])
def test_a_datasets_audio_and_images_are_decoded_here(folder, layout):
    (picture,), png = draw_images(1, 0), io.BytesIO()
    picture.save(png, "PNG")
    rows = {"speech": [{"bytes": tone(22_050), "path": "a.wav"}], "photo": [{"bytes": png.getvalue(), "path": "a.png"}]}
    table = (
        datasets.Dataset.from_dict(rows).cast_column("speech", datasets.Audio()).cast_column("photo", datasets.Image())
    )
    if layout == "saved":
        table.save_to_disk(folder / "set")
    else:
        table.to_parquet(folder / "set" / "data" / "train-00000-of-00001.parquet")
    assert_is_the_tone(samples.clips(given(audio={"dataset": "set"}), 1, 16_000, 0)[0])
    assert samples.images(given(image={"dataset": "set"}), 1, 0)[0].tobytes() == picture.tobytes()


def test_a_folder_of_audio_files_as_a_dataset(folder):
    (folder / "clips").mkdir()
    (folder / "clips" / "a.wav").write_bytes(tone(16_000))
    assert_is_the_tone(samples.clips(given(audio={"dataset": "clips"}), 1, 16_000, 0)[0])


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("rows.csv", 'id,text\n1,"a, b"\n2,c\n', ["a, b", "c"]),
        ("rows.jsonl", '{"text": "a"}\n{"text": "b"}\n', ["a", "b"]),
        ("rows.csv", "id,code\n1,a; b\n2,c; d\n", ["a; b", "c; d"]),
        ("rows.csv", 'prompt\n"a, b\nc, d\ne, f"\n"g, h"\n', ["a, b\nc, d\ne, f", "g, h"]),
        ("joined.txt", "\ufeffa\n\ufeffb\n", ["a", "b"]),
    ],
)
def test_a_file_that_is_named_alone_is_read_as_its_kind(folder, name, content, texts):
    (folder / name).write_bytes(content.encode())
    assert samples.texts(given(text=name), 2) == texts


def test_a_table_is_refused_as_a_url():
    with pytest.raises(UsageError, match="is a table"):
        samples.texts(given(text="http://127.0.0.1/rows.csv?download=1"), 2)


def test_a_url_is_retried_and_then_cached(server):
    server.answers = [503, HANG_UP, LINES]
    source = given(text={"url": server.url, "sha256": hashlib.sha256(LINES).hexdigest()})
    assert samples.texts(source, 2) == samples.texts(source, 2) == ["first line", "second line"]
    assert server.answers == []


def test_a_damaged_cache_is_fetched_again(server, folder):
    server.answers = [LINES, LINES]
    source = given(text={"url": server.url, "sha256": hashlib.sha256(LINES).hexdigest()})
    samples.texts(source, 1)
    (cached,) = (folder / "cache").iterdir()
    cached.write_bytes(b"damaged")
    assert samples.texts(source, 1) == ["first line"]


@pytest.mark.parametrize(
    ("answers", "limits", "message"),
    [
        ([404], {}, "answered 404"),
        ([500, 500], {"retries": 1}, "answered 500"),
        ([SILENCE, SILENCE], {"retries": 1, "timeout": 0.2}, "longer than 0.2 s"),
        ([LINES], {"max_bytes": 5}, "larger than 5 bytes"),
        ([LINES], {"sha256": "0" * 64}, "sha256"),
    ],
)
def test_a_failed_download_is_explained_and_not_cached(server, folder, answers, limits, message):
    server.answers = list(answers)
    with pytest.raises(UsageError, match=message) as refused:
        samples.texts(given(text={"url": f"{server.url}?token=secret"} | limits), 1)
    assert "secret" not in str(refused.value)
    # On a busy machine, the client may give up before the server has read its request.
    assert all(server.asked.acquire(timeout=60) for _ in answers)
    assert not (folder / "cache").exists()
