"""Names of folders that are not names of classes."""

import re
from collections.abc import Collection

from drod.data.names import ROLES, folded, letters, role_in_any_spelling, words

PATIENTS = "patient|case|lesion|slide|specimen"
SUBJECTS = f"{PATIENTS}|subject|participant|person|session|video|clip|burst"
"""What several related images are of, or come from."""
PEOPLE = "patient|subject|participant|person|case"
"""Of those, the ones that have the others. Visits and sessions are often numbered anew for each."""

_SUBJECT = re.compile(rf"(?<![a-z])({SUBJECTS})[-_ ]?(?:id)?[-_ ]?0*([0-9]+)", re.I)
_MASKS = re.compile(r".*(mask|segment|annotation|groundtruth|trimap).*|(gt|seg|label|anno)s?")
_CONTAINER = r"im(age|g)s?|photos?|pictures?|pics|jpe?gs?|pngs?|data(set)?|sets?|raw|all|files|original"
_GENERIC = re.compile(rf"({_CONTAINER}|{'|'.join(ROLES)}|masks?|labels?|annotations?|unknown|[0-9])+")
_UNLABELLED = re.compile(
    rf"({_CONTAINER})?(not?(label\w*|class(es|ified)?)|un(label|sort|classif|categori|annotat)\w*|inbox|inference"
    rf"|(to|for|needs?)(be)?(label|sort|predict|classif|review|annotat)\w*|(seg)?pred(ict(ions?)?)?)({_CONTAINER})?"
)
_BATCH = re.compile(
    rf"(.*[\W_])?({_CONTAINER}|batch|part|folder|fold|chunk|shard|session|day|week|month|cam(era)?|site|video"
    r"|clip|seq(uence)?|burst|client|device|run|take|trial|version|v)([\W_]*[0-9]+|[\W_]+[a-z])"
    r"|(19|20)[0-9]{2}([\W_]?[01][0-9]([\W_]?[0-3][0-9])?)?|(?-i:[0-9]{3}[A-Z_][A-Z0-9_]{4})",
    re.I,
)
_VARIANT = re.compile(
    r"day|night|front|back|side|top|new|old|extra|more|other|misc|full|small|large|crop(s|ped)?|aug\w*|output"
    r"|resized|rgb|depth|gr[ae]y|colou?r|jan\w*ry|feb\w*ry|march|april|may|june|july|august|(sept|nov|dec)ember|october"
    rf"|(in|out)doors?|google|bing|flickr|web|[0-9]+x|({SUBJECTS}|user)[0-9]+"
)
_MONTH = r"(jan|febr?)(uary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|(sept?|nov|dec)(ember)?|oct(ober)?"
_DATE = re.compile(
    r"((19|20)\d\d(\d{4}|[-_. ]\d\d?[-_. ]\d\d?)|\d\d?[-_.]\d\d?[-_.](19|20)?\d\d)(\D.*)?"
    rf"|[\d\W_]*({_MONTH})[\d\W_]*(19|20)\d\d|(mon|tues|wednes|thurs|fri|satur|sun)day",
    re.I,
)
_STORAGE = re.compile(r"dcim|camera(roll|uploads)?|frames|downloads?|screenshots|(new|untitled)folder\d*")


def is_container(name: str) -> bool:
    """Such as `images` or `dataset`."""
    return bool(re.fullmatch(f"({_CONTAINER})+", letters(name)))


def is_generic(name: str) -> bool:
    """Such as `images`, `train_images` or `test1`. A number alone can be a class."""
    return bool(_GENERIC.fullmatch(letters(name))) and not letters(name).isdecimal()


def are_generic(names: set[str]) -> bool:
    """Also for `pets_train` and `pets_test`, which differ only in their split."""
    rests = {tuple(word for word in words(name) if word not in ROLES) for name in names}
    are_splits = len(names) > 1 and len(rests) == 1 and all(map(role_in_any_spelling, names))
    return are_splits or all(map(is_generic, names))


def is_unlabelled(name: str) -> bool:
    """Such as `no_label` or `test`. `train` and `valid` can be classes."""
    is_for_testing = is_generic(name) and re.search("test|val(?!id$)", letters(name))
    return bool(is_for_testing or _UNLABELLED.fullmatch(letters(name)))


def is_batch(name: str) -> bool:
    """Such as `part 2`, `cam_a`, `2024-05` or `100CANON`."""
    return bool(_BATCH.fullmatch(name))


def is_for_filing(name: str) -> bool:
    """Such as `01.05.2024`, `2024-05-01 trip`, `Monday` or `DCIM`, which say nothing of what photos show."""
    return is_batch(name) or bool(_DATE.fullmatch(name) or _STORAGE.fullmatch(letters(name)))


def is_place(name: str) -> bool:
    """Such as `store 2` or `Hospital North`."""
    return bool(
        re.match(r"(store|shop|branch|hospital|clinic|farm|factory|line|lab|station)([\W_]|\d)", name, re.I)
    )


def is_for_masks(name: str) -> bool:
    """Such as `masks`, `SegmentationClass` or `gt`. Only the pixels can tell such a folder from a class."""
    return bool(_MASKS.fullmatch(letters(name)))


def may_be_finer_class(name: str) -> bool:
    """Such as `Gala` or `012.Albatross`, but not an id, a date or a variant."""
    is_words = re.fullmatch(r"[\d\W_]*[^\W\d_]\D*", name)
    is_part = is_for_filing(name) or is_variant(name) or is_generic(name) or is_unlabelled(name)
    return bool(is_words) and not is_part and not re.match(rf"({SUBJECTS})([\W_]|$)", name, re.I)


def are_ids(names: Collection[str]) -> bool:
    """Such as `P01` and `P02`, or numbers from 1. Not `class 1`, numbers from 0, or WordNet's long ones."""
    if all(map(str.isdecimal, names)):
        return "0" not in map(folded, names)
    stems = {re.sub("[0-9]{1,5}$", "#", letters(name)) for name in names}
    return len(stems) == 1 and bool(
        re.fullmatch(r"(?!c#|class|label|grade|type|level|stage)\D+#", min(stems))
    )


def subject_in(path: str) -> str:
    """The id such as `patient 12` in a path, or nothing. A person's comes before any other."""
    found = min(_SUBJECT.finditer(path), key=lambda id_: not re.match(PEOPLE, id_[1], re.I), default=None)
    return f"{found[1].casefold()} {found[2]}" if found else ""


def is_variant(name: str) -> bool:
    """Such as `night`, `indoor` or `person 2`, which more often divide a class than name one."""
    return bool(_VARIANT.fullmatch(letters(name)))
