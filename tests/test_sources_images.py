"""Image caption files, each in its real shape: where the images lie, languages, translations."""

import copy
import gzip
import io
import json
import pickle
import tarfile

import pytest

from dali_pipes.errors import DataError
from dali_pipes.sources import Caption, read_catalog
from tests.test_sources_datasets import make

PAIRS = {"a.jpg": ("A dog , wet .", '" Stop " says a sign .'), "b.jpg": ("Two cats .",)}


def read(source, **options):
    return read_catalog(source, media="image", **options)


def pairs(catalog):
    return dict(zip(catalog.names, catalog.captions, strict=True))


def languages(captions):
    return [getattr(caption, "language", None) for caption in captions]


def translations(captions):
    groups = {}
    for caption in captions:
        if getattr(caption, "group", None) is not None:
            groups.setdefault(caption.group, []).append(str(caption))
    return sorted(groups.values())


def test_media_decides_what_a_folder_holds(tmp_path):
    make(tmp_path, "cat/a.JPG", "cat/b.mp4", "dog/c.webp")
    assert read(tmp_path).names == ["cat/a.JPG", "dog/c.webp"]
    assert read_catalog(tmp_path).names == ["cat/b.mp4"]
    with pytest.raises(ValueError, match="'video' or 'image'"):
        read_catalog(tmp_path, media="sound")


def test_a_caption_keeps_its_facts():
    (kept,) = read([("a.jpg", None, Caption(" Hund ", "de", 0))]).captions[0]
    for caption in (kept, pickle.loads(pickle.dumps(kept)), copy.deepcopy(kept)):
        assert (caption, caption.language, caption.group) == ("Hund", "de", 0)


def test_coco(tmp_path):
    images = [{"id": n, "file_name": f"{x}.jpg", "width": 9} for n, x in enumerate("abc")]
    notes = [(1, "Two cats .\n"), (0, PAIRS["a.jpg"][0]), (0, PAIRS["a.jpg"][1])]
    notes = [{"image_id": image, "id": 7, "caption": text} for image, text in notes]
    document = {"licenses": [{"id": 1}], "images": images, "annotations": notes}
    name = "annotations/captions_val2017.json"
    make(tmp_path, "val2017/a.jpg", "train2017/a.jpg", **{name: document})
    for root in (None, tmp_path, tmp_path / "val2017"):
        catalog = read(tmp_path / name, root=root)
        assert catalog.root / catalog.names[0] == tmp_path / "val2017/a.jpg"
        assert catalog.captions == [*PAIRS.values(), ()]
    for broken, cause in ({"image_id": 9, "caption": "x"}, "'9' is not"), ({"bbox": []}, "caption"):
        make(tmp_path, **{name: document | {"annotations": [broken]}})
        with pytest.raises(DataError, match=cause):
            read(tmp_path / name)


def test_karpathy_trains_on_restval(tmp_path):
    rows = [("train2014", "train"), ("val2014", "restval"), ("val2014", "test")]
    images = [
        {"filepath": folder, "filename": f"{n}.jpg", "split": split, "sentids": [n], "imgid": n}
        | {"sentences": [{"raw": f"Raw {n}.", "tokens": ["raw"]}]}
        for n, (folder, split) in enumerate(rows)
    ]
    path = make(tmp_path, **{"k.json": {"images": images, "dataset": "coco"}}) / "k.json"
    wanted = {"train2014/0.jpg": ("Raw 0.",), "val2014/1.jpg": ("Raw 1.",)}
    assert pairs(read(path, split="train")) == wanted
    assert read(path, split="test").names == ["val2014/2.jpg"]
    with pytest.raises(DataError, match="pass split="):
        read(path)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{name}#{n}\t{text}"),
        ("", "{name}#{n} {text}"),
        ("", "{text}\t{name}#{n}"),
        ("", "{name}#enc#{n} {text}"),
        ("", "{name}#{n}|{text}"),
        ("", "{name}#{n},{quoted}"),
        ("image\tcaption\n", "{name}#{n}\t{text}"),
        ("image,caption\n", "{name},{quoted}"),
        ("image_name| comment_number| comment\n", "{name}| {n}| {text}"),
        ("filepath\ttitle\n", "{name}\t{text}"),
        ("title\tfilepath\n", "{quoted}\t{name}"),
    ],
)
def test_flickr_its_mirrors_and_open_clip(tmp_path, header, row):
    lines = [
        row.format(name=name, n=n, text=text, quoted='"' + text.replace('"', '""') + '"')
        for name, texts in PAIRS.items()
        for n, text in enumerate(texts)
    ]
    make(tmp_path, "Images/b.jpg", **{"list.token": header + "\r\n".join(lines)})
    catalog = read(tmp_path / "list.token")
    assert pairs(catalog) == PAIRS
    assert catalog.root == tmp_path / "Images"


def test_the_known_faults_of_flickr_files(tmp_path):
    bars = "image_name| comment_number| comment\na.jpg| 3| One .\na.jpg| 4   A dog runs .\n"
    tokens = "a.jpg#0\tOne .\nb.jpg.1#0\tNo such image\nc.jpg#0\t\n"
    make(tmp_path, **{"results.csv": bars, "tokens.txt": tokens})
    assert pairs(read(tmp_path / "results.csv")) == {"a.jpg": ("One .", "A dog runs .")}
    wanted = {"a.jpg": ("One .",), "b.jpg.1": ("No such image",), "c.jpg": ()}
    assert pairs(read(tmp_path / "tokens.txt")) == wanted


def test_the_image_folder_is_never_guessed_between_two(tmp_path):
    text = "a.jpg#0\tA dog .\n"
    make(tmp_path, "large/a.jpg", "small/a.jpg", **{"all.txt": text})
    with pytest.raises(DataError, match=r"large or in .*small; pass the folder as root="):
        read(tmp_path / "all.txt")
    make(tmp_path / "other", "train/a.jpg", **{"val.txt": text})
    assert read(tmp_path / "other/val.txt").root == tmp_path / "other"


def test_several_files_join_by_image(tmp_path):
    rows = [
        {"file_name": "images/a.jpg", "id": "x y", "en": "A dog.", "de": "Ein Hund.", "sr": 8},
        {"file_name": "images/a.jpg", "id": "y z", "en": "It runs.", "de": "Er rennt.", "sr": 8},
        {"file_name": "images/b.jpg", "en": ["One.", "Two."], "de": ["Eins.", "Zwei."]},
    ]
    files = {
        "both.jsonl": "\n".join(map(json.dumps, rows)),
        "zh.txt": "a.jpg#zhc#0 一只狗。\n",
        "captions_French.csv": "image,caption\na.jpg,Un chien.\n",
    }
    make(tmp_path, "images/a.jpg", **files)
    for root in (None, tmp_path, tmp_path / "images"):
        catalog = read([tmp_path / name for name in files], root=root)
        assert [catalog.root / name for name in catalog.names] == [
            tmp_path / "images" / name for name in PAIRS
        ]
        first, second = catalog.captions
        assert languages(first) == ["en", "de", "en", "de", "zh", "fr"]
        assert translations(first) == [["A dog.", "Ein Hund."], ["It runs.", "Er rennt."]]
        assert (languages(second), translations(second)) == (["en", "en", "de", "de"], [])
    assert not translations(read(tmp_path / "both.jsonl", columns="group=").captions[0])


def test_a_row_for_each_language(tmp_path):
    text = (
        "image;caption;Language;translation_id;score\n"
        "a.jpg;A dog.;English;1;0.5\na.jpg;Ein Hund.;de-AT;1;2\na.jpg;Ajá kan.;yo;;\n"
    )
    path = make(tmp_path, **{"list.csv": text}) / "list.csv"
    (captions,) = read(path, columns="target=score").captions
    assert languages(captions) == ["en", "de", "yo"]
    assert translations(captions) == [["A dog.", "Ein Hund."]]
    assert [caption.target for caption in captions] == ["0.5", "2", None]


def test_multi30k(tmp_path):
    files = {
        "image_splits/train.txt": "a.jpg\nb.jpg#403680\nc.jpg\n",
        "image_splits/val.txt": "v.jpg\n",
        "raw/val.en": "Other.\n",
        "raw/train.en": "A dog.\n\n# 3\tis, it says\n\n",
    }
    make(tmp_path, **files)
    packed = tmp_path / "raw/train.de.gz"
    packed.write_bytes(gzip.compress(b"Ein Hund.\nKatzen.\nDrei."))
    listed = tmp_path / "image_splits/train.txt"
    for source in (listed, tmp_path / "raw/train.*", [packed, tmp_path / "raw/train.en", listed]):
        catalog = read(source, root=tmp_path)
        assert catalog.names == ["a.jpg", "b.jpg", "c.jpg"]
        assert catalog.captions[1:] == [("Katzen.",), ("Drei.", "# 3\tis, it says")]
        assert languages(catalog.captions[0]) == ["de", "en"]
        assert translations(catalog.captions[0]) == [["Ein Hund.", "A dog."]]
    with pytest.raises(DataError, match="pass split="):
        read(tmp_path / "raw/*")
    packed.write_bytes(gzip.compress(b"Ein Hund.\nDrei.\n"))
    with pytest.raises(DataError, match=r"train.de.gz has 2 lines, but .* lists 3 images"):
        read(listed)
    packed.write_bytes(packed.read_bytes()[:-9])
    with pytest.raises(DataError, match=r"cannot read .*train.de.gz"):
        read(listed)


def test_multi30k_descriptions_are_not_translations(tmp_path):
    make(tmp_path, **{"val.1.en": "A dog.\n", "val.1.de": "Gras.\n"})
    with pytest.raises(DataError, match="nothing says of which images"):
        read(tmp_path / "val.1.*")
    make(tmp_path, **{"val_images.txt": "a.jpg\n"})
    (captions,) = read(tmp_path / "val.1.*").captions
    assert (languages(captions), translations(captions)) == (["de", "en"], [])


def test_hugging_face_folder(tmp_path):
    files = {
        "train/metadata.csv": "file_name,caption_en,caption_de\na.png,A dog.,Ein Hund.\n",
        "test/metadata.jsonl": {"file_name": "b.png", "additional_feature": "Two grey cats."},
    }
    make(tmp_path, "train/a.png", "test/b.png", **files)
    assert translations(read(tmp_path, split="train").captions[0]) == [["A dog.", "Ein Hund."]]
    assert pairs(read(tmp_path, split="test")) == {"test/b.png": ("Two grey cats.",)}


def test_webdataset(tmp_path):
    members = {"0.jpg": "xx", "0.txt": "Ein Hund.", "0.json": '{"LANGUAGE": "de"}', "1.webp": "y"}
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    for _ in ("scanned", "from the cache"):
        catalog = read(tmp_path, cache=tmp_path / ".cache")
        assert pairs(catalog) == {"0.tar/0.jpg": ("Ein Hund.",), "0.tar/1.webp": ()}
        assert languages(catalog.captions[0]) == ["de"]


def test_the_real_flickr_files(samples):
    catalog = read(samples / "flickr8k_1000/{*.caption.txt,translations.jsonl}")
    assert len(catalog) == 1000
    assert all((catalog.root / name).is_file() for name in catalog.names)
    found = [language for captions in catalog.captions for language in languages(captions)]
    counts = {"en": 5937, "zh": 5000, "de": 937, "fr": 937, "cs": 937}
    assert {language: found.count(language) for language in set(found)} == counts
    assert sum(len(translations(captions)) for captions in catalog.captions) == 937
