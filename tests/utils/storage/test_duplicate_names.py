from utils.sources.frame import InputItem
from utils.storage import output_paths
from utils.storage.output_paths import OutputPathAllocator, get_output_paths


def test_incremental_duplicate_name_index_is_linear(monkeypatch):
    lookups, basename = [], output_paths.get_url_filename
    monkeypatch.setattr(output_paths, "get_url_filename", lambda url: lookups.append(url) or basename(url))
    allocator, index, assigned = OutputPathAllocator((), False, False, True), output_paths.DuplicateNameIndex(), {}
    urls = [f"http://host/{number}/x.jpg" for number in range(200)] + ["http://host/x.dng"]
    for url in urls:
        item = InputItem(url, "image", address=url)
        allocator.assign_paths([item], assigned)
        index.mark_inputs([item], assigned)
        assigned[url] = item.media_type, get_output_paths(item)
    assert [output_paths.has_duplicate_name for _, output_paths in assigned.values()] == [False, *[True] * 199, False]
    assert len(lookups) <= 2 * len(urls)
