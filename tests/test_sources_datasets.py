"""Folders, tars and the annotation files of known data sets, each in its real shape."""

import io
import json
import os
import tarfile
from pathlib import Path

import pytest

from dali_pipes.errors import DataError
from dali_pipes.sources import NO_LABEL, read_catalog


def make(root, *names, **texts):
    for name, text in {**dict.fromkeys(names, ""), **texts}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text if isinstance(text, str) else json.dumps(text), newline="")
    return root


def labelled(catalog):
    return list(zip(catalog.names, catalog.labels.tolist(), strict=True))


def test_class_folders(tmp_path):
    data = make(tmp_path / "data", "b/2.AVI", "b/10.avi", "b/deep/x.mp4", "a/z.mp4", "loose.mp4")
    make(data, "a/._z.mp4", ".cache/y.mp4", "__MACOSX/a/z.mp4", "a/z.jpg", "docs/notes.txt")
    make(tmp_path, "elsewhere/w.mkv")
    (data / "c").symlink_to(tmp_path / "elsewhere")
    (data / "a/loop").symlink_to(data)
    (data / "a/up").symlink_to(tmp_path)
    (data / "a/gone.mp4").symlink_to("nowhere")
    catalog = read_catalog(data)
    assert catalog.classes == ["a", "b", "c"]
    assert labelled(catalog) == [
        *[("loose.mp4", NO_LABEL), ("a/gone.mp4", 0), ("a/z.mp4", 0)],
        *[("b/10.avi", 1), ("b/2.AVI", 1), ("b/deep/x.mp4", 1), ("c/w.mkv", 2)],
    ]
    assert read_catalog(data / "c").labels is None
    assert read_catalog(data / "b/2.AVI").names == ["2.AVI"]
    with pytest.raises(DataError, match="holds no videos"):
        read_catalog(data / "docs")


def test_folder_labels_are_not_renumbered(tmp_path):
    numbered = make(tmp_path / "n", "10/a.mp4", "2/b.mp4")
    assert labelled(read_catalog(numbered)) == [("10/a.mp4", 10), ("2/b.mp4", 2)]
    named = make(tmp_path / "m", "360/a.mp4", "car/b.mp4", "train/c.mp4")
    (named / "bus").mkdir()
    assert read_catalog(named).labels.tolist() == [0, 2, 3]
    classes = ["Train", "Car", "360"]
    assert read_catalog(named, classes=classes).labels.tolist() == [2, 1, 0]


def test_split_folders_are_not_classes(tmp_path):
    make(tmp_path, "set/train/ant/a.mp4", "set/train/bee/b.mp4", "set/val/bee/c.mp4")
    with pytest.raises(DataError, match=r"'train', 'val'.*split="):
        read_catalog(tmp_path)
    assert labelled(read_catalog(tmp_path, split="validation")) == [("set/val/bee/c.mp4", 1)]
    assert read_catalog(tmp_path, split="all").labels.tolist() == [0, 1, 1]


KINETICS = (
    "label,youtube_id,time_start,time_end,split\n"
    "playing harp,-abc_DEF123,5,15,train\n"
    '"faceplanting (fail)",zyx987-WVU_,120,130,train\n'
    "playing harp,missing0000,0,10,train\n"
)


@pytest.mark.parametrize(
    ("harp", "fail", "cut", "suffix"),
    [
        ("", "", True, ".mp4"),
        ("train/", "train/", True, ".mp4"),
        ("playing harp/", "faceplanting (fail)/", True, ".mp4"),
        ("videos/train/playing_harp/", "videos/train/faceplanting_-fail-/", True, ".mkv"),
        ("", "", False, ".mp4"),
        ("playing_harp/", "faceplanting_(fail)/", False, ".mp4"),
    ],
)
def test_kinetics(tmp_path, harp, fail, cut, suffix):
    times = ["_000005_000015", "_000120_000130", "_000000_000010"] if cut else [""] * 3
    stems = [f"{harp}-abc_DEF123", f"{fail}zyx987-WVU_", f"{harp}missing0000"]
    names = [stem + time + suffix for stem, time in zip(stems, times, strict=True)]
    make(tmp_path, *names[:2], "val/other.avi", **{"train.csv": KINETICS})
    catalog = read_catalog(tmp_path / "train.csv")
    assert labelled(catalog) == list(zip(names, [1, 0, 1], strict=True))
    assert catalog.spans is None


def test_kinetics_test_lists_and_uncut_videos(tmp_path):
    text = "youtube_id,time_start,time_end,split\nabc,1,11,test\n"
    path = make(tmp_path, **{"test.csv": text}) / "test.csv"
    catalog = read_catalog(path)
    assert (catalog.names, catalog.labels) == (["abc_000001_000011.mp4"], None)
    uncut = read_catalog(path, columns="start=time_start,end=time_end")
    assert (uncut.names, uncut.spans.tolist()) == (["abc.mp4"], [[1, 11]])


def test_ucf101(tmp_path):
    first, second = "Hammering/v_Hammering_g08_c01.avi", "HammerThrow/v_HammerThrow_g08_c01.avi"
    lists = {
        "trainlist01.txt": f"{first} 2\r\n{second} 3\r\n",
        "testlist01.txt": f"{first}\r\n{second}\r\n",
        "renamed.txt": f"{first} 2\n{second} 3\n",
        "from_zero.txt": f"{first} 1\n{second} 2\n",
    }
    index = "1 Archery\r\n2 Hammering\r\n3 HammerThrow\r\n"
    make(tmp_path, **lists, **{"classInd.txt": index, "trainlist02.txt": f"{first} 3\n"})
    for name in lists:
        catalog = read_catalog(tmp_path / name)
        assert labelled(catalog) == [(first, 1), (second, 2)]
        assert catalog.classes == ["Archery", "Hammering", "HammerThrow"]
    with pytest.raises(DataError, match=r"line 1.*columns="):
        read_catalog(tmp_path / "trainlist02.txt")
    assert read_catalog(tmp_path / "trainlist02.txt", columns="path,label").labels.tolist() == [3]

    away = make(tmp_path / "away", **lists)
    with pytest.raises(DataError, match=r"classInd\.txt.*classes="):
        read_catalog(away / "trainlist01.txt")
    for name in lists:
        assert read_catalog(away / name, classes=tmp_path / "classInd.txt").labels.tolist() == [
            1,
            2,
        ]


def test_hmdb51(tmp_path):
    flags = {
        "wave_test_split1.txt": "#1_(a);b,c.avi 1 \nd.avi 2 \ne.avi 0 \n",
        "brush_hair_test_split1.txt": "f.avi 2 \ng.avi 1 \n",
        "wave_test_split2.txt": "d.avi 1 \n",
        "brush_hair_test_split2.txt": "f.avi 2 \n",
    }
    splits = make(tmp_path / "splits", **flags)
    train = [("brush_hair/g.avi", 0), ("wave/#1_(a);b,c.avi", 1)]
    assert labelled(read_catalog(splits, root=tmp_path, split="train1")) == train
    assert labelled(read_catalog(f"{splits}/*_split1.txt", root=tmp_path, split="train")) == train
    assert labelled(read_catalog(splits, root=tmp_path, split="train2")) == [("wave/d.avi", 1)]
    one = read_catalog(splits / "wave_test_split1.txt", root=tmp_path, split="test")
    assert labelled(one) == [("wave/d.avi", 1)]
    for split in (None, "train"):
        with pytest.raises(DataError, match="'train1', 'test1', 'train2'"):
            read_catalog(splits, split=split)


def test_something_something(tmp_path):
    rows = [
        {"id": "78687", "label": "holding a cup", "template": "Holding [something]"},
        {"id": "42", "label": "moving a pen, slowly", "template": "Moving [something], slowly"},
    ]
    rows = [row | {"placeholders": ["it"]} for row in rows]
    make(tmp_path, "20bn-something-something-v2/42.webm", **{"train.json": rows})
    with pytest.raises(DataError, match=r"labels\.json"):
        read_catalog(tmp_path / "train.json")
    labels = {"Moving something, slowly": "0", "Holding something": "1"}
    make(tmp_path, **{"labels.json": labels, "test.json": [{"id": "42"}]})
    catalog = read_catalog(tmp_path / "train.json")
    names = [f"20bn-something-something-v2/{video}.webm" for video in (78687, 42)]
    assert labelled(catalog) == list(zip(names, [1, 0], strict=True))
    assert catalog.captions == [("holding a cup",), ("moving a pen, slowly",)]
    assert read_catalog(tmp_path / "test.json").names == names[1:]


def test_msrvtt(tmp_path):
    videos = [
        {"video_id": f"video{i}", "id": i, "category": 9 - i, "split": split}
        | {"start time": 137.7, "end time": 149.4, "url": "somewhere"}
        for i, split in enumerate(["train", "validate", "test"])
    ]
    sentences = [
        {"caption": f"text {n}", "video_id": f"video{i}", "sen_id": n}
        for n, i in enumerate([2, 0, 1, 0, 2])
    ]
    files = {
        "MSRVTT_data.json": {"info": {}, "videos": videos, "sentences": sentences},
        "train.9k.csv": "video_id\nvideo2\nvideo0\n",
        "wrong.csv": "video_id\nvideo7\n",
        "test.csv": 'key,vid_key,video_id,sentence\nret0,msr1,video1,"a man, singing"\n',
    }
    make(tmp_path, "TrainValVideo/video0.mp4", "TrainValVideo/video1.mp4", **files)
    make(tmp_path, "TestVideo/video2.mp4")
    document = tmp_path / "MSRVTT_data.json"
    with pytest.raises(DataError, match="split="):
        read_catalog(document)
    train = read_catalog(document, split="train")
    assert labelled(train) == [("TrainValVideo/video0.mp4", 9)]
    assert (train.captions, train.spans) == ([("text 1", "text 3")], None)
    subset = tmp_path / "train.9k.csv"
    for catalog in (read_catalog(subset), read_catalog(document, split=subset)):
        assert catalog.names == ["TestVideo/video2.mp4", "TrainValVideo/video0.mp4"]
        assert catalog.captions == [("text 0", "text 4"), ("text 1", "text 3")]
    test = read_catalog(tmp_path / "test.csv")
    assert (test.names, test.captions) == (["TrainValVideo/video1.mp4"], [("a man, singing",)])
    with pytest.raises(DataError, match=r"line 2: 'video7' is not in"):
        read_catalog(tmp_path / "wrong.csv")


@pytest.mark.parametrize("folders", [("videos/000001_000050/", "videos/000051_000100/"), ("", "")])
def test_webvid(tmp_path, folders):
    text = (
        "videoid,contentUrl,duration,page_dir,name\n"
        '31,scheme://name/31.mp4,PT00H00M11S,000001_000050,"Sea, at dawn"\n'
        "7,scheme://name/7.mp4,PT00H00M09S,000051_000100,Clip 5.mov\n"
    )
    make(tmp_path, f"{folders[0]}31.mp4", **{"results.csv": text})
    catalog = read_catalog(tmp_path / "results.csv")
    assert catalog.names == [f"{folders[0]}31.mp4", f"{folders[1]}7.mp4"]
    assert catalog.captions == [("Sea, at dawn",), ("Clip 5.mov",)]


def test_hugging_face_folders(tmp_path):
    files = {
        "train/metadata.csv": "file_name,additional_feature\nx/a.mp4,A dog runs\n",
        "test/metadata.jsonl": '{"file_name": "b.mp4", "text": "A cat"}\n',
    }
    make(tmp_path, "train/x/a.mp4", "train/unlisted.mp4", "test/b.mp4", **files)
    train = read_catalog(tmp_path, split="train")
    assert (train.names, train.captions) == (["train/x/a.mp4"], [("A dog runs",)])
    test = read_catalog(tmp_path / "test")
    assert (test.names, test.captions) == (["b.mp4"], [("A cat",)])
    with pytest.raises(DataError, match="split="):
        read_catalog(tmp_path)


def test_a_stray_metadata_file_hides_no_videos(tmp_path):
    make(tmp_path, "a/x.mp4", "b/y.mp4", **{"metadata.csv": "id,duration\nx,3\n"})
    assert labelled(read_catalog(tmp_path)) == [("a/x.mp4", 0), ("b/y.mp4", 1)]
    make(tmp_path, **{"a/metadata.csv": "file_name,text\nx.mp4,A cat\n"})
    catalog = read_catalog(tmp_path)
    assert (catalog.names, catalog.captions) == (["a/x.mp4", "b/y.mp4"], [("A cat",), ()])


def test_parquet(tmp_path):
    pa = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    table = {"file_name": ["a.mp4", "b.mp4"], "label": [4, None], "caption": [["x", "y"], None]}
    parquet.write_table(pa.table(table), tmp_path / "metadata.parquet")
    catalog = read_catalog(tmp_path)
    assert labelled(catalog) == [("a.mp4", 4), ("b.mp4", NO_LABEL)]
    assert catalog.captions == [("x", "y"), ()]
    (tmp_path / "metadata.parquet").write_text("not parquet")
    with pytest.raises(DataError, match=r"metadata\.parquet as Parquet"):
        read_catalog(tmp_path)


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def contents(catalog):
    return [
        (catalog.root / archive).read_bytes()[offset : offset + size]
        for archive, (offset, size) in zip(catalog.archives, catalog.extents, strict=True)
    ]


def test_webdataset_shards(tmp_path):
    long = "deep/" * 30 + "k"
    first = {"0.txt": b"a cat\n", "0.mp4": b"A" * 700, "0.cls": b"3", "._0.mp4": b"x"}
    first |= {"1.left.mp4": b"B", "1.json": b'{"caption": "a dog", "de": "ein Hund", "label": 5}'}
    second = {"./0.mp4": b"C", "./0.txt": b"", f"{long}.webm": b"D", "lone.txt": b"no video"}
    shards = [write_tar(tmp_path / f"0{i}.tar", m) for i, m in enumerate([first, second])]
    make(tmp_path, "00_stats.json")
    for source in (tmp_path, shards, f"{tmp_path}/{{00..01}}.tar", f"{tmp_path}/0*"):
        catalog = read_catalog(source)
        names = ["00.tar/0.mp4", "00.tar/1.left.mp4", "01.tar/0.mp4", f"01.tar/{long}.webm"]
        assert labelled(catalog) == list(zip(names, [3, 5, NO_LABEL, NO_LABEL], strict=True))
        assert contents(catalog) == [b"A" * 700, b"B", b"C", b"D"]
        assert catalog.captions == [("a cat",), ("a dog",), (), ()]
    assert read_catalog(shards[0], columns="caption=de").captions == [(), ("ein Hund",)]
    with pytest.raises(DataError, match=r"02\.tar: No such file"):
        read_catalog(f"{tmp_path}/{{00..02}}.tar")
    with pytest.raises(DataError, match="limit"):
        read_catalog(f"{tmp_path}/{{0..99999999999}}.tar")


def test_tars_beside_loose_videos_add_only_what_is_new(tmp_path):
    write_tar(make(tmp_path, "cat/a.mp4") / "all.tar", {"cat/a.mp4": b"A", "b.mp4": b"B"})
    catalog = read_catalog(tmp_path)
    assert labelled(catalog) == [("cat/a.mp4", 0), ("all.tar/b.mp4", NO_LABEL)]
    assert catalog.archives == ["", "all.tar"]


def test_a_damaged_tar_never_loses_samples_quietly(tmp_path):
    members = {f"{i}.mp4": b"x" * 600 for i in range(3)}
    whole = write_tar(tmp_path / "a.tar", members).read_bytes()
    packed = write_tar(tmp_path / "a.tar", members, "w:gz").read_bytes()
    blotted = [whole[:1536] + byte * 512 + whole[2048:] for byte in (b"?", b"\0")]
    for data in (b"", whole[:1536], whole[:1600], whole[:2300], packed, *blotted):
        (tmp_path / "a.tar").write_bytes(data)
        with pytest.raises(DataError, match=r"a\.tar is cut short, damaged or compressed"):
            read_catalog(tmp_path / "a.tar")


def test_tar_listings_are_kept_until_they_no_longer_hold(tmp_path, monkeypatch):
    shard, cache = write_tar(tmp_path / "a.tar", {"0.mp4": b"A", "0.txt": b"x"}), tmp_path / "cache"
    read_catalog(shard, cache=cache)
    with monkeypatch.context() as patch:
        patch.delattr(tarfile, "open")
        warm = read_catalog(shard, cache=cache)
    assert (contents(warm), warm.captions) == ([b"A"], [("x",)])

    (stored,) = cache.iterdir()
    good = stored.read_bytes()
    for damaged in (b"", good[:-9], good[:20] + bytes([good[20] ^ 1]) + good[21:]):
        stored.write_bytes(damaged)
        assert contents(read_catalog(shard, cache=cache)) == [b"A"]
    write_tar(shard, {"1.mp4": b"BB"})
    os.utime(shard, (1, 1))
    assert contents(read_catalog(shard, cache=cache)) == [b"BB"]
    assert contents(read_catalog(shard, cache=shard / "unwritable")) == [b"BB"]


@pytest.mark.parametrize("source", ["list.txt", "kinetics.csv", "data", None])
def test_file_calls_do_not_grow_with_the_entries(tmp_path, monkeypatch, source):
    def calls(count):
        names = [f"data/cat/v{i}_000000_000010.mp4" for i in range(count)]
        rows = "".join(f"cat,v{i},0,10\n" for i in range(count))
        texts = {"list.txt": "".join(f"../{count}/{name} 0\n" for name in names)}
        texts["kinetics.csv"] = "label,youtube_id,time_start,time_end\n" + rows
        root = make(tmp_path / str(count), *names, **texts)
        made = []
        with monkeypatch.context() as patch:
            for name in ("stat", "lstat", "scandir", "listdir", "readlink", "access", "getcwd"):
                real = getattr(os, name)
                patch.setattr(os, name, lambda *a, f=real, **k: made.append(f) or f(*a, **k))
            assert len(read_catalog(root / source if source else names)) == count
        return len(made)

    assert calls(2) == calls(40)


@pytest.mark.skipif(not os.environ.get("DALI_PIPES_SAMPLES"), reason="needs the sample videos")
def test_real_kinetics_folders(tmp_path):
    root = Path(os.environ["DALI_PIPES_SAMPLES"]) / "videos/kinetics_original"
    rows = [
        "{},{},{},{},val\n".format(path.parent.name, *path.stem.rsplit("_", 2))
        for path in sorted(root.glob("*/*.mp4"))
    ]
    make(tmp_path, **{"val.csv": "label,youtube_id,time_start,time_end,split\n" + "".join(rows)})
    assert labelled(read_catalog(tmp_path / "val.csv", root=root)) == labelled(read_catalog(root))
