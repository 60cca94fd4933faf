import itertools
import os

from utils.storage.output_paths import split_suffix


def test_split_suffix_equals_splitext():
    paths = ["".join(characters) for length in range(6) for characters in itertools.product("a./\\ ", repeat=length)]
    assert list(map(split_suffix, paths)) == list(map(os.path.splitext, paths))
