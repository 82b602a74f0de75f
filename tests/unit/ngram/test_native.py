import mmap
from pathlib import Path

import pytest

from draftlane.speculation.ngram.native import address_of, reserve


def flags_of_mapping(address):
    holds_it = False
    for first, *rest in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not first.endswith(":"):
            start, end = (int(bound, 16) for bound in first.split("-"))
            holds_it = start <= address < end
        elif holds_it and first == "VmFlags:":
            return rest
    raise LookupError(address)


@pytest.mark.parametrize("huge_pages", [True, False])
def test_huge_pages_are_asked_for_on_a_python_that_lacks_their_name(huge_pages, monkeypatch):
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    kernel_has_them = Path("/sys/kernel/mm/transparent_hugepage").exists()
    pages = reserve(4 << 20, huge_pages=huge_pages)
    assert ("hg" in flags_of_mapping(address_of(pages))) == (huge_pages and kernel_has_them)
