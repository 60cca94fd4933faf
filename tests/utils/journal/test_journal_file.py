import json
from contextlib import closing

from utils.journal.journal_file import JOURNAL_FILENAME, JournalFile
from utils.storage.run_directory import RunDirectory


def test_each_record_gets_one_line_even_if_a_value_resembles_a_record(tmp_path):
    run_directory = RunDirectory(tmp_path)
    records = [{"source": f'a"}},{{"run":"{run_directory.run_id}"\n'}, {"claims": [{"a": 1}, {"b": 2}]}, {}]
    with closing(JournalFile(run_directory, is_shared=False)) as file:
        file.append_records()
        file.append_records(*records)
    lines = (tmp_path / JOURNAL_FILENAME).read_text().splitlines()
    assert list(map(json.loads, lines)) == [{"run": run_directory.run_id, **record} for record in records]
