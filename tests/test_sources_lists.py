"""Lists in general: shapes, labels, spans, captions, and the ways that people save them."""

import csv
import io
import json
import math
import random
import subprocess
import sys

import numpy as np
import pytest

from dali_pipes.errors import DataError
from dali_pipes.sources import NO_LABEL, Record, read_catalog


@pytest.fixture
def read(tmp_path):
    def read(text, name="list.txt", **options):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_catalog(path, **options)

    return read


NAMES = ["a/one.mp4", "b/my clip, part 2.MP4", "#fun;3.avi"]


@pytest.mark.parametrize(
    "text",
    [
        "{0} 7\n{1} 0\n{2} 12\n",
        "{0} 7\n{1} 0\n{2} 12",
        "\ufeff{0} 7\r\n\r\n{1}   0  \r\n{2} 12\r\n\r\n",
        "{0} 7\r{1} 0\r{2} 12\r",
        "My training list\n\n# made by a script\n{0} 7\n# {0} 1\n{1} 0\n{2} 12\n",
        "path label\n{0} 7\n{1} 0\n{2} 12\n",
        "Videos\nFile Label\n{0} 7\n{1} 0\n{2} 12\n",
        '"{0}" 7\n"{1}" 0\n"{2}" 12\n',
        "{0}\t7\n{1}\t0\n{2}\t12\n",
        '{0},7\n"{1}",0\n{2},12\n',
        '{0}, 7\n"{1}", 0\n{2}, 12\n',
        'sep=;\n{0};7\n{1};0\n"{2}";12\n',
        "{0} 7.000e+00\n{1} 0.000e+00\n{2} 1.200e+01\n",
        '```\n{0},7\n"{1}",0\n{2},12\nTotal,19\n```\n',
        "{0}|7\n{1}|0\n{2}|12\n",
        'Video list,,\n,,\n File Name ,LABEL,\n{0},7.0,\n,,\n"{1}",0.0,\n{2},12.0,\n',
        ',label,video\n0,7,{0}\n1,0,"{1}"\n,label,video\n2,12,{2}\n',
        'id,class,where\nx,7,{0}\ny,0,"{1}"\nz,12,{2}\n',
        "a\\one.mp4 7\n./b//my clip, part 2.MP4 0\nb/../{2} 12\n",
    ],
)
def test_everyday_variants_read_like_the_clean_list(read, tmp_path, text):
    catalog = read(text.format(*NAMES), "train.csv")
    assert (catalog.root, catalog.names) == (tmp_path, NAMES)
    assert catalog.labels.tolist() == [7, 0, 12]
    assert catalog.classes is catalog.captions is catalog.spans is catalog.archives is None


def test_random_tables_come_back_as_written(read):
    rng = random.Random(0)

    def text():
        return "x" + "".join(rng.choices("ab é字,;|\"'#.", k=rng.randrange(8))) + "y"

    for _ in range(150):
        rows = [
            {
                "path": f"{text()}{i}.mp4",
                "label": rng.randrange(50),
                "caption": text(),
                "end": i + 1,
            }
            for i in range(rng.randint(1, 5))
        ]
        header = rng.sample(list(rows[0]), 4)
        file = io.StringIO()
        file.write(rng.choice(["", "\ufeff", "Export of 2024\n\n"]))
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.DictWriter(file, header, delimiter=rng.choice(",;\t|"), quoting=quoting)
        writer.writeheader()
        writer.writerows(rows)
        catalog = read(file.getvalue())
        assert catalog.names == [row["path"] for row in rows]
        assert catalog.labels.tolist() == [row["label"] for row in rows]
        assert catalog.captions == [(row["caption"],) for row in rows]
        assert catalog.spans.tolist() == [[0, row["end"]] for row in rows]


def test_bare_paths_have_no_labels(read):
    catalog = read("x/a b.mp4\nx/c, d.mp4\nx/odd.xyz\n")
    assert catalog.names == ["x/a b.mp4", "x/c, d.mp4", "x/odd.xyz"]
    assert catalog.labels is None
    assert read("x/a.mp4\ny/b.mp4\n", classes=["y", "x"]).labels.tolist() == [1, 0]


def test_a_first_row_with_an_unusual_suffix_is_no_title(read):
    assert read("a.xyz 1\nb.mp4 2\n").names == ["a.xyz", "b.mp4"]


def test_missing_labels_and_repeated_rows_are_kept(read):
    catalog = read("a.mp4 3\nb.mp4\na.mp4 3\nc.mp4 -1\n")
    assert catalog.names == ["a.mp4", "b.mp4", "a.mp4", "c.mp4"]
    assert catalog.labels.tolist() == [3, NO_LABEL, 3, -1]


def test_dali_lists_and_several_labels_are_never_confused(read):
    text = "a.mp4 0\nb.mp4 1 5 10\nb.mp4 2 3\n"
    with pytest.raises(DataError, match=r"line 2.*path,label,start,end.*path,labels"):
        read(text)
    timed = read(text, columns="path,label,start,end")
    assert timed.labels.tolist() == [0, 1, 2]
    assert timed.spans.tolist() == [[0, math.inf], [5, 10], [3, math.inf]]
    several = read(text, columns=("path", "labels"))
    assert several.labels.tolist() == [[0, NO_LABEL, NO_LABEL], [1, 5, 10], [2, 3, NO_LABEL]]
    assert several.spans is None
    assert read("my a.mp4 4 1.0 2.5\n").spans.tolist() == [[1, 2.5]]
    assert read("a.mp4 1 2 3 4\n").labels.tolist() == [[1, 2, 3, 4]]
    assert read("a.mp4 1,2\nb.mp4 3,4\n").labels.tolist() == [[1, 2], [3, 4]]


def test_times_as_spreadsheets_write_them(read):
    catalog = read("Video;Start (s);End (s)\na.mp4;1,500;0:01:02,5\nb.mp4;;1:30\n")
    assert catalog.spans.tolist() == [[1.5, 62.5], [0, 90]]


def test_names_are_sorted_unless_classes_say_otherwise(read, tmp_path):
    text = "path,labels\na.mp4,run\nb.mp4,high jump;run\n"
    catalog = read(text)
    assert catalog.classes == ["high jump", "run"]
    assert catalog.labels.tolist() == [[1, NO_LABEL], [0, 1]]
    files = {
        "plain.txt": "run\r\nsit\r\n\r\nhigh jump\r\n",
        "first.txt": "0 run\n1 sit\n2 high jump\n",
        "last.txt": "high jump 2\nrun 0\nsit 1\n",
        "table.csv": 'id,name\n0,run\n1,sit\n2,"high jump"\n',
        "wide.csv": "Classes;;\nName; ID; Note\nsit;1.0;x\nrun;0.0;\nhigh jump;2.0;y\n",
        "spaced.txt": "id name\n0 run\n1 sit\n2 high jump\n",
        "list.json": '["run", "sit", "high jump"]',
        "map.json": '{"run": "0", "sit": "1", "high jump": "2"}',
        "id2label.json": '{"0": "run", "1": "sit", "2": "high jump"}',
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    wanted = ["run", "sit", "high jump"]
    for classes in [wanted, {"sit": 1, "run": 0, "high jump": 2}, *map(tmp_path.joinpath, files)]:
        catalog = read(text, classes=classes)
        assert catalog.classes == wanted
        assert catalog.labels.tolist() == [[0, NO_LABEL], [2, 0]]
    assert read("a.mp4 2\n", classes=wanted).labels.tolist() == [2]


def test_names_that_look_the_same_are_one_class(read):
    text = "path,label\na.mp4,caf\xe9 au lait\nb.mp4,cafe\u0301\xa0au  lait\n"
    assert read(text).classes == ["caf\xe9 au lait"]


def test_splits_of_one_table_number_their_classes_alike(read):
    text = "path,label,split\na.mp4,ant,train\nb.mp4,bee,train\nc.mp4,bee,Validation\n"
    val = read(text, split="val")
    assert (val.names, val.labels.tolist(), val.classes) == (["c.mp4"], [1], ["ant", "bee"])
    assert len(read(text, split="all")) == 3
    with pytest.raises(DataError, match="split="):
        read(text)


def test_rows_of_one_file_and_span_merge(read):
    catalog = read(
        "video,start,end,caption\nb.mp4,0,5,one\na.mp4,0,5,two\nb.mp4,5,9,three\n"
        './b.mp4,0,5.0,"four,\nfive"\nb.mp4,0,5,one\nc.mp4,,,\n'
    )
    assert catalog.names == ["b.mp4", "a.mp4", "b.mp4", "c.mp4"]
    assert catalog.captions == [("one", "four,\nfive", "one"), ("two",), ("three",), ()]


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("c.csv", "video,caption_1,caption_2\na.mp4,a cat,a dog\n", None),
        ("c.csv", "video,captions\na.mp4,\"['a cat', 'a dog']\"\n", None),
        ("c.csv", "video,captions\na.mp4,['a cat' 'a dog']\n", None),
        ("c.csv", "video,en,de,fr\na.mp4,a cat,a dog,x\n", "caption=en,caption=de"),
        ("c.csv", "Datei;Satz\na.mp4;a cat\na.mp4;a dog\n", {"caption": "satz"}),
        ("c.tsv", "a.mp4\ta cat\na.mp4\ta dog\n", "path,caption"),
        ("c.txt", "a.mp4 a cat\na.mp4 a dog\n", "path,caption"),
        ("c.jsonl", '{"video": "a.mp4", "text": ["a cat", "a dog"]}\n\n', None),
        ("c.json", '{"file": "a.mp4", "text": "a cat"}\n{"file": "a.mp4", "text": "a dog"}', None),
        ("c.json", '{"data": [{"path": "a.mp4", "captions": ["a cat", "a dog"]}]}', None),
    ],
)
def test_several_captions_a_video(read, name, text, columns):
    catalog = read(text, name, columns=columns)
    assert (catalog.names, catalog.captions) == (["a.mp4"], [("a cat", "a dog")])


@pytest.mark.parametrize("captions", [['"Hi" he said', "b"], ['"open', 'a 12"'], ['a "b"', '"c']])
def test_quotes_in_a_tsv_without_quoting_stay_text(read, captions):
    catalog = read("filepath\ttitle\na.mp4\t{}\nb.mp4\t{}\n".format(*captions))
    assert catalog.captions == [(caption,) for caption in captions]


def test_ids_find_their_files(read, tmp_path):
    (tmp_path / "videos").mkdir()
    for name in ("x.avi", "x.jpg", "y.avi", "z.mkv"):
        (tmp_path / "videos" / name).touch()
    catalog = read("video_id,caption\nx,one\nz,two\ngone,three\n")
    assert catalog.names == ["videos/x.avi", "videos/z.mkv", "videos/gone.avi"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        ("path,label\n", {}, "lists no samples"),
        ("a.mp4 1\nb.mp4 1O\n", {}, "line 2.*'1O'.*classes="),
        ("a.mp4 run\nb.mp4 RUN\n", {}, "line 2.*spelling of 'run'.*classes="),
        ("youtube_id;time_start;time_end\nx;1.120;1.130\n", {}, "line 2.*whole seconds"),
        ("a.mp4 1.5\n", {}, "line 1.*not a whole number"),
        ("a.mp4 cat\n\nb.mp4 dog\n", {"classes": ["cat"]}, "line 3.*'dog'.*classes="),
        ("a.mp4 1\n", {"classes": ["cat"]}, "line 1.*past the last class"),
        ("a.mp4,a man cooks\n", {}, "line 1.*path,label.*path,caption"),
        ("cat,a.mp4\ndog,b.mp4\n", {}, "line 1.*columns='-,path'"),
        ("Datei;Klasse\na.mp4;1\n", {}, "'Klasse'.*columns="),
        ("video,title,description\na.mp4,x,y\n", {}, "several may hold the captions"),
        ("video,caption\na.mp4,x\nb.mp4,one, two\n", {}, "line 3.*quotes"),
        ('video,caption\na.mp4,"open\nb.mp4,a 12"\n', {}, "line 2.*quote"),
        ("video,caption\n,text\n", {}, "line 2.*path is empty"),
        ("video,caption\na.mp4,x\n", {"columns": {"caption": "en"}}, "names 'en'"),
        ("video,start_frame\na.mp4,30\n", {}, "in seconds"),
        ("a.mp4 0 1.0 2.0\nb.mp4 0 5.0 2.0\n", {}, "line 2.*not after the start"),
        ("a.mp4 0 1.0 -2.0\n", {}, "line 1.*negative"),
        ('video,start\na.mp4,"1,234"\n', {}, "line 2.*two ways"),
        ("a.mp4 0\n", {"split": "train"}, "has no splits"),
        ("a.mp4 0\nscheme://name/b.mp4 1\n", {}, "line 2.*address"),
        ("é.mp4 0\n".encode("cp1252"), {}, "encoding="),
        ("a.mp4 0\n".encode("utf-16"), {}, "encoding="),
        pytest.param("a.mp4 0\n" + "x" * 1_000_001, {}, "line 2.*limit", id="long line"),
        pytest.param("a.mp4" + ",1" * 1000, {}, "line 1.*limit", id="many cells"),
        pytest.param("a.mp4 1" + ",1" * 1000, {}, "line 1.*limit", id="many labels"),
    ],
)
def test_bad_or_ambiguous_lists_name_the_cause(read, text, options, message):
    with pytest.raises(DataError, match=rf"list\.txt.*{message}"):
        read(text, **options)


def test_other_encodings_are_read_when_named(read):
    assert read("é.mp4\t0\r\n".encode("utf-16"), encoding="utf-16").names == ["é.mp4"]


def test_bad_settings(read, tmp_path):
    with pytest.raises(TypeError, match=r"'splits'.*root, classes, split, columns, encoding"):
        read("a.mp4", splits="train")
    with pytest.raises(ValueError, match=r"'path,lable'.*label, caption"):
        read("a.mp4", columns="path,lable")
    with pytest.raises(DataError, match="not a folder"):
        read("a.mp4", root=tmp_path / "absent")
    with pytest.raises(DataError, match="save it as CSV"):
        read("PK", "list.xlsx")
    with pytest.raises(DataError, match="line 2: not JSON"):
        read('{"path": "a.mp4"}\n{"path": \n', "list.jsonl")
    with pytest.raises(DataError, match="does not exist"):
        read_catalog(tmp_path / "absent.csv")


def test_names_stay_relative_wherever_the_list_lies(read, tmp_path):
    (tmp_path / "lists").mkdir()
    (tmp_path / "data").mkdir()
    for text in ("../data/a/x.mp4\n../data/b/y.mp4", "{0}/data/a/x.mp4\n{0}/data/b/y.mp4"):
        catalog = read(text.format(tmp_path), "lists/train.txt")
        assert (catalog.root, catalog.names) == (tmp_path / "data", ["a/x.mp4", "b/y.mp4"])
    catalog = read(f"x.mp4\n{tmp_path}/data/y.mp4\n/other/z.mp4", root=tmp_path / "data")
    assert catalog.names == ["x.mp4", "y.mp4", "/other/z.mp4"]


def test_several_lists_are_joined(tmp_path):
    for folder, text in (("a", "x.mp4 cat\n"), ("b", "y.mp4\n")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "list.txt").write_text(text)
    catalog = read_catalog(str(tmp_path / "*/list.txt"))
    assert (catalog.names, catalog.labels.tolist()) == (["a/x.mp4", "b/y.mp4"], [0, NO_LABEL])


def test_records_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    catalog = read_catalog(
        [
            Record(tmp_path / "v/a.mp4", 3, "one", 1.0, 2.0),
            {"path": "v/b/c.mp4", "label": np.int64(5), "caption": ["two", "three"]},
            ("v/d.mp4", None, "four", 4),
            "v/e",
        ]
    )
    assert (catalog.root, catalog.names) == (tmp_path / "v", ["a.mp4", "b/c.mp4", "d.mp4", "e"])
    assert catalog.labels.tolist() == [3, 5, NO_LABEL, NO_LABEL]
    assert catalog.captions == [("one",), ("two", "three"), ("four",), ()]
    assert catalog.spans.tolist() == [[1, 2], [0, math.inf], [4, math.inf], [0, math.inf]]
    assert read_catalog({"a.mp4": "dog", "b.mp4": "cat"}).labels.tolist() == [1, 0]
    assert read_catalog([("a.mp4", "a cat")], columns="path,caption").captions == [("a cat",)]
    assert read_catalog(iter(["x/a.mp4"]), root=tmp_path).names == ["x/a.mp4"]
    assert read_catalog(["a.mp4", "a.mp4"]).names == ["a.mp4", "a.mp4"]
    with pytest.raises(DataError, match=r"item 1.*neither a path"):
        read_catalog(["a.mp4", 7])


def test_parquet_without_pyarrow_says_what_to_install(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DataError, match="pip install pyarrow"):
        read("", "list.parquet")


def test_json_keys_may_appear_late(read):
    rows = [{"path": f"{i}.mp4"} for i in range(200)] + [{"path": "x.mp4", "label": 4}]
    assert read(json.dumps(rows), "list.json").labels.tolist() == [NO_LABEL] * 200 + [4]


def test_importing_stays_light():
    code = "import sys, dali_pipes.sources; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert not {b"torch", b"av", b"numba", b"pyarrow"} & set(loaded.split())
